# @package _global_
# An outcome reward model.
defaults:
  - _post_training
  - override /objective: orm
  - override /data: ultrafeedback

name: orm
model: {embedding_dropout: 0, attention_dropout: 0, residual_dropout: 0}
data:
  batch_size: 1
  global_batch_size: 16
