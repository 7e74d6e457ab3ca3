# @package _global_
# Knowledge distillation: the student learns a teacher's distribution of each next token.
defaults:
  - _post_training
  - override /objective: distill
  - override /data: gsm8k

name: distill
objective:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  batch_size: 2
  global_batch_size: 16
optim:
  lr: 1e-4

where:
  - key: objective.records
    is: [text]
    set:
      epochs: null  # Text has steps or tokens.
