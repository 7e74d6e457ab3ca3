# @package _global_
# What the post-training experiments share: a small chat model, on one device of any kind.
defaults:
  - override /optim: fine_tuning
  - override /distributed: eager_fp32

init_from: HuggingFaceTB/SmolLM2-135M-Instruct
epochs: 1
checkpoint:
  dump: {every: 100, keep: 2}
  eval: {every: 100, keep: 1}
eval:
  validation: {max_steps: 256}
