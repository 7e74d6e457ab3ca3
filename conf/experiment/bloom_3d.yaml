# @package _global_
# Megatron-DeepSpeed's BLOOM job on AzureML: 203B parameters on 10 nodes of 8 GPUs.
defaults:
  - override /model: bloom_203b
  - override /data: roots
  - override /distributed: compiled_bf16
  - override /launcher: azureml

name: bloom_3d
steps: 100_000
seed: 42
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
  dump: {every: 100, keep: 2}  # each has 2.2 TiB
  eval: {every: 1000, keep: 2}
stop:
  every_steps: 500
  after_minutes: 5990
eval:
  validation: {max_steps: 92}  # of each source: about the recipe's 40 batches of 64 in all
  generator: {tp_size: 8, fsdp_type: full_shard}
logging:
  freq: 1
