# @package _global_
# The best recipe that we know for a loss in a given time. model.n_layers is its one knob:
# whatever is `derived` follows from it, unless it is given. See docs/fast-lm.md.
defaults:
  - override /model: fast
  - override /data: embedded
  - override /optim: fast

name: fast_lm
steps: derived
data:
  seq_len: derived
  batch_size: derived
  global_batch_size: derived
  tokenizer: {name: tiktoken, path: "embedded://bpe-1792"}
distributed:
  compile: true
  model_dtype: auto
