# @package _global_
# A process reward model.
defaults:
  - _post_training
  - override /objective: prm
  - override /data: math_shepherd

name: prm
data:
  packing: true
  batch_size: 1
  global_batch_size: 4
