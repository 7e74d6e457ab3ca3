# wsd's schedule, for short runs of small models.
defaults:
  - wsd
  - _self_

name: muon
