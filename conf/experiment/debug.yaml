# @package _global_
# The smallest run with two sources, grouped queries, document masks, accumulation, saves and
# validation.
defaults:
  - override /model: llama_debug
  - override /data: embedded
  - override /distributed: eager_fp32

name: debug
steps: 20
data:
  seq_len: 64
  batch_size: 2
  global_batch_size: 8
  doc_masking: true
optim:
  lr: 3e-3
  warmup: 2
checkpoint:
  dump: {every: 10, keep: 2}
  eval: {every: 10, keep: 2}
eval:
  validation: {max_steps: 4}
logging:
  freq: 1
