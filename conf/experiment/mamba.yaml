# @package _global_
# Lingua's Mamba-2 baseline, on the data and the schedule of large_lm.
defaults:
  - large_lm
  - override /model: mamba_1b
  - _self_

name: mamba
distributed:
  selective_activation_checkpointing: true  # The states of its chunks would not fit.
