# @package _global_
# The 1B Byte Latent Transformer, on as many patches as large_lm has tokens.
defaults:
  - override /model: blt_1b
  - override /data: dclm_bytes
  - override /distributed: compiled_bf16
  - override /eval: commonsense

name: blt_1b
steps: 60_000
async_eval_gpus: 8
data:
  seq_len: 18432  # 4,096 patches of 4.5 bytes
  batch_size: 1
  global_batch_size: 256
optim:
  lr: 4e-4
launcher:
  gpus_per_node: 8
checkpoint:
  dump: {every: 2500, keep: 3}
  eval: {every: 5000, keep: -1}
