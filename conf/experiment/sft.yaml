# @package _global_
# Supervised fine-tuning.
defaults:
  - _post_training
  - override /objective: sft
  - override /data: gsm8k

name: sft
data:
  packing: true
  batch_size: 1
  global_batch_size: 4
optim:
  lr: 1e-4
