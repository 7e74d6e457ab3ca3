# @package _global_
# The small byte model whose uncertainty decides where a BLT's patches start.
defaults:
  - override /model: blt_entropy
  - override /data: dclm_bytes
  - override /distributed: compiled_bf16

name: blt_entropy
steps: 100_000
data:
  seq_len: 8192
  global_batch_size: 16
optim:
  lr: 4e-4
  warmup: 500
checkpoint:
  dump: {every: 2500, keep: 3}
  eval: {every: 10_000, keep: 1}
eval:
  validation: {max_steps: 1024}
