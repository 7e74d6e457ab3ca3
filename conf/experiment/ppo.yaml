# @package _global_
# Proximal policy optimization with a critic, rewarded for right answers.
defaults:
  - _post_training
  - override /objective: ppo
  - override /data: gsm8k

name: ppo
model: {embedding_dropout: 0, attention_dropout: 0, residual_dropout: 0}
data:
  batch_size: 4
  global_batch_size: 32
optim:
  lr: 3e-6
  scheduler: constant
logging:
  freq: 1
