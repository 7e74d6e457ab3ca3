# @package _global_
# Megatron-DeepSpeed's BLOOM job on AzureML: 203B parameters on 10 nodes of 8 GPUs.
defaults:
  - override /model: bloom_176b
  - override /data: roots
  - override /distributed: compiled_bf16
  - override /launcher: azureml

name: bloom_3d
steps: 100_000
seed: 42
model:
  # The recipe has 144400, which 96 heads do not divide and which would make 20T parameters.
  dim: 14400
  n_layers: 80
  n_heads: 96
  multiple_of: 1
  max_seqlen: 2048
  init_base_std: 0.006
  embedding_dropout: 0.1  # Megatron's defaults
  attention_dropout: 0.1
  residual_dropout: 0.1
data:
  global_batch_size: 64
optim:
  lr: 6e-5
  lr_min_ratio: 0.1
  warmup: 0
  decay_vectors: false
distributed:
  tp_size: 8
  pp_size: 10
  full_activation_checkpointing: true
launcher:
  nodes: 10
  gpus_per_node: 8
  compute: azureml:bloom
  environment: azureml:ACPTEnv@latest
  inputs:
    data.root_dir: azureml://datastores/bloomdatastore/paths/bloom-data/bigscience-catalogue-lm-data_bloom_bin
checkpoint:
  dump: {every: 100, keep: 0}
  eval: {every: 1000, keep: 0}
stop:
  every_steps: 500
  after_minutes: 5990
eval:
  validation: {max_steps: 92}  # of each source: about the recipe's 40 batches of 64 in all
  generator: {tp_size: 8, fsdp_type: full_shard}
logging:
  freq: 1
