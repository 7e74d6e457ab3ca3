# @package _global_
# The runs of docs/study.md: the recipe of fast_lm, small enough for a dozen of them on a laptop.
defaults:
  - fast_lm
  - _self_

name: study
steps: 600
model:
  n_layers: 2
  bigram_rows: null  # At these widths, that table would be most of the parameters.
data:
  seq_len: 128
  batch_size: 8
  load_async: false
distributed:
  compile: false  # Compiling would take longer than it saves.
checkpoint:
  eval: {every: null}
eval:
  validation: {max_steps: 128}
