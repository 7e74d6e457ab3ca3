# @package _global_
# Turns an ordinary decoder into a block-diffusion model.
defaults:
  - _post_training
  - override /objective: block_diffusion
  - override /data: gsm8k

name: block_diffusion
model:
  diffusion: {canvas_length: 32}
data:
  batch_size: 2
  global_batch_size: 8
optim:
  lr: 3e-4
  warmup: 10
