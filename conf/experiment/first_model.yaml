# @package _global_
# What scripts/quickstart runs: the recipe of fast_lm, from nothing to a scored model on two cores.
defaults:
  - fast_lm
  - override /eval: embedded
  - _self_

name: first_model
steps: 1100
model:
  n_layers: 2
data:
  batch_size: 4
distributed:
  compile: false  # Compiling would take longer than it saves.
checkpoint:
  dump: {every: 400, keep: 1}
  eval: {every: null}
logging:
  freq: 20
