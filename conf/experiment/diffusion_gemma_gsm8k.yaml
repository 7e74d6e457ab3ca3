# @package _global_
# Automodel's block-diffusion fine-tuning of DiffusionGemma 26B-A4B on GSM8K, on 8 GPUs.
# Unlike that recipe, it reads GSM8K as published, and validates on its test split.
defaults:
  - override /model: diffusion_gemma_26b
  - override /data: gsm8k
  - override /objective: block_diffusion

name: diffusion_gemma_gsm8k
init_from: google/diffusiongemma-26B-A4B-it
steps: 800
model:
  attn_impl: sdpa
  routing: {frozen: true}
data:
  batch_size: 1
  global_batch_size: 8
  pad_to_multiple: 256
optim:
  lr: 1.5e-4
  beta1: 0.95
  beta2: 0.99
  weight_decay: 1e-4
  warmup: 25
distributed:
  ep_size: 8
  full_activation_checkpointing: true
  timeout_minutes: 10
launcher:
  gpus_per_node: 8
checkpoint:
  dump: {every: 400}
  eval: {every: 400}
eval:
  validation: {max_steps: 256}
  generator: {ep_size: 8, fsdp_type: no_shard}
logging:
  freq: 5
