# @package _global_
# From nothing to a scored model in a few minutes on two cores.
defaults:
  - override /model: llama_1m
  - override /data: embedded
  - override /optim: wsd
  - override /distributed: compiled_fp32
  - override /eval: embedded

name: quickstart
steps: 800
async_eval_gpus: 1
data:
  seq_len: 256
  batch_size: 8
  tokenizer: {name: tiktoken, path: "embedded://bpe-1792"}
checkpoint:
  dump: {every: 200, keep: 1}
  eval: {every: 400, keep: 1}
logging:
  freq: 20
