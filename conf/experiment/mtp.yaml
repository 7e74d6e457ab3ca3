# @package _global_
# Lingua's recipe for multi-token prediction: three heads on one trunk, on the data of large_lm.
defaults:
  - large_lm
  - _self_

name: mtp
steps: 1000
model:
  dim: 1024
  n_layers: 8
  n_heads: 8
  mtp: {depth: 2, kind: parallel}
data:
  batch_size: 16
  global_batch_size: 128
  n_views: 4  # so that each head has a target for the last tokens of a row too
optim:
  lr: 3e-4
  weight_decay: 0.1
  warmup: 2000
  clip: 10
checkpoint:
  dump: {every: 500}
  eval: {every: 1000}
