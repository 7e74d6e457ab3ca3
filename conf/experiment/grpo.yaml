# @package _global_
# Group relative policy optimization, rewarded for right answers.
defaults:
  - _post_training
  - override /objective: grpo
  - override /data: gsm8k

name: grpo
model: {embedding_dropout: 0, attention_dropout: 0, residual_dropout: 0}
data:
  batch_size: 4
  global_batch_size: 4
optim:
  lr: 3e-6
  scheduler: constant
logging:
  freq: 1
