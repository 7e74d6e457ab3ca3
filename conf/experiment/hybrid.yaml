# @package _global_
# A hybrid of Gated DeltaNet and attention, on the data and the schedule of large_lm.
defaults:
  - large_lm
  - override /model: hybrid_1b
  - _self_

name: hybrid
data:
  doc_masking: true
optim:
  decay_vectors: false  # Decay would pull each head's rate of forgetting toward one value.
