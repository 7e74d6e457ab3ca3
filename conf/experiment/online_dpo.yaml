# @package _global_
# DPO on pairs of the model's own answers, of which the right one is chosen.
defaults:
  - _post_training
  - override /objective: online_dpo
  - override /data: gsm8k

name: online_dpo
model: {embedding_dropout: 0, attention_dropout: 0, residual_dropout: 0}
data:
  batch_size: 4
  global_batch_size: 16
optim:
  lr: 3e-6
  scheduler: constant
logging:
  freq: 1
