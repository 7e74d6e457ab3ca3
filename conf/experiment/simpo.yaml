# @package _global_
# Preference optimization without a reference.
defaults:
  - _post_training
  - override /objective: simpo
  - override /data: ultrafeedback

name: simpo
model: {embedding_dropout: 0, attention_dropout: 0, residual_dropout: 0}
data:
  batch_size: 1
  global_batch_size: 16
optim:
  lr: 5e-6
