# @package _global_
# Lingua's 1B baseline: 63B tokens of DCLM, first trained on 64 GPUs.
defaults:
  - override /model: llama_1b
  - override /data: dclm
  - override /optim: cosine_1b
  - override /distributed: compiled_bf16
  - override /eval: commonsense

name: large_lm
steps: 60_000
seed: 777
async_eval_gpus: 8
data:
  global_batch_size: 256  # so that any number of GPUs trains the same run
checkpoint:
  dump: {every: 2500, keep: 3}
  eval: {every: 5000, keep: -1}
logging:
  freq: 1
profiling:
  run: true
  mem_warmup: 0
  mem_steps: 4
  profile_warmup: 100
  profile_steps: 4
