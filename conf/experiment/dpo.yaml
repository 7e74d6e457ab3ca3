# @package _global_
# Direct preference optimization.
defaults:
  - _post_training
  - override /objective: dpo
  - override /data: ultrafeedback

name: dpo
model: {embedding_dropout: 0, attention_dropout: 0, residual_dropout: 0}
data:
  batch_size: 1
  global_batch_size: 16
optim:
  lr: 5e-6
