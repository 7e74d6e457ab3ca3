# @package _global_
# Automodel's fine-tuning of MiniMax-M2.5 on HellaSwag: 229B parameters on 8 nodes of 8 GPUs.
# Unlike that recipe, it validates on the validation split, and saves checkpoints.
defaults:
  - override /model: minimax_m2
  - override /data: hellaswag
  - override /objective: sft
  - override /optim: fine_tuning
  - override /distributed: compiled_bf16
  - override /launcher: slurm

name: minimax_m2_hellaswag
init_from: MiniMaxAI/MiniMax-M2.5
epochs: 2
seed: 1234
model:
  routing: {bias_rate: 1e-3}
data:
  batch_size: 1
  global_batch_size: 512
  pad_to_multiple: 160
optim:
  lr: 1e-5
  scheduler: constant
distributed:
  pp_size: 2
  ep_size: 32
  pp_schedule: interleaved_1f1b
  layers_per_stage: 2
  round_stages: down
  timeout_minutes: 10
  offload_optimizer: true  # fp32 moments would leave a GPU of 80 GB no room
launcher:
  nodes: 8
  gpus_per_node: 8
checkpoint:
  dump: {every: 1000, keep: 1}  # each has 2.5 TiB
  eval: {every: 1000, keep: 1}
eval:
  generator: {ep_size: 32, fsdp_type: no_shard}
logging:
  freq: 1
