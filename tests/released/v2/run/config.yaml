name: run
dump_dir: run
steps: 6
epochs: null
tokens: null
flops: null
seed: 42
init_from: null
branch_from: null
anneal: false
metric: null
probe_freq: 3
async_eval_gpus: null
plugins: []
callbacks: []
model:
  family: null
  dim: 8
  n_layers: 2
  vocab_size: null
  vocab_multiple_of: 1
  max_seqlen: null
  weight_tying: false
  heads: vocabulary
  diffusion: null
  blt: null
  mixers:
  - attention
  part_options: {}
  feed_forwards:
  - true
  mtp:
    depth: 0
    kind: sequential
    loss_weight: null
  n_heads: 2
  n_kv_heads: 1
  head_dim: null
  kv_share_factor: null
  sliding_window: null
  window_pattern: S
  full_layers: null
  values_from_keys: false
  attention_scale: null
  attention_softcap: null
  attention_gate: false
  attention_sinks: false
  mla: null
  attention_part: null
  attn_impl: auto
  positions: rope
  rope_layers:
  - true
  rope_theta: 10000.0
  rope_fraction: 1.0
  rope_frequency_share: 1.0
  rope_scaling: null
  ffn_dim: 16
  ffn_dim_multiplier: null
  multiple_of: 32
  activation: silu
  ffn_gated: true
  feed_forward_part: null
  moe: null
  routing:
    balance_loss: 0.0
    device_balance_loss: 0.0
    communication_loss: 0.0
    z_loss: 0.0
    bias_rate: 0.0
    capacity_factor: null
    input_jitter: 0.0
    logit_noise: 0.0
    frozen: false
    force_balance: false
  norm: rms
  norm_eps: 1.0e-05
  norm_gains: true
  norm_offset: false
  embedding_norm: false
  pre_norms: true
  post_norms: false
  qk_norm: null
  value_norm: false
  value_embedding_every: null
  residual_scalars: false
  smear: false
  bigram_rows: null
  qkv_bias: false
  attention_out_bias: false
  ffn_bias: false
  logit_bias: false
  embedding_multiplier: 1.0
  depth_multiplier: null
  logit_multiplier: 1.0
  logit_softcap: null
  embedding_dropout: null
  attention_dropout: null
  residual_dropout: null
  init_base_std: null
  init_depth_scaled: false
  init_zero_outputs: false
  init_embedding_std: null
  init_head_std: null
  mup_base_dim: null
data:
  text_field: null
  text_unit: file
  max_record_mb: 64.0
  max_bad_records: 0
  root_dir: .
  sources:
    counting.jsonl: 2.0
    sums.jsonl: 1.0
  split: null
  add_eos: true
  chat_template: null
  enable_thinking: null
  prompts_as_chat: false
  loss_on: all
  packing: false
  pad_to_multiple: 8
  overlong: truncate
  shuffle: true
  sources_after:
    4:
      counting.jsonl: 1.0
      sums.jsonl: 3.0
  batch_size: 2
  global_batch_size: 4
  ramp_up: null
  seq_len: 24
  n_views: 2
  add_bos: true
  doc_masking: true
  load_async: true
  num_workers: 1
  prefetch_size: 64
  tokenizer:
    name: bytes
    path: null
  added_tokens: []
  added_special_tokens: []
optim:
  name: adamw
  options: {}
  groups: []
  lr: 0.003
  weight_decay: 0.1
  decay_vectors: true
  beta1: 0.9
  beta2: 0.95
  epsilon: 1.0e-08
  moments_dtype: fp32
  clip: 1.0
  scheduler: cosine
  warmup: 2
  lr_min_ratio: 0.1
  decay_fraction: 0.1
  decay_steps: null
  cycle_length: 1.0
  cosine_theta: 1.0
  exp_factor: 0.5
  schedule_start: 0
  weight_decay_schedule: null
  average:
    decay: 0.5
  roles:
    embedding:
      lr_ratio: 1.0
      weight_decay: null
      beta2: null
      epsilon: null
      optimizer: null
    hidden:
      lr_ratio: 1.0
      weight_decay: null
      beta2: null
      epsilon: null
      optimizer: null
    readout:
      lr_ratio: 1.0
      weight_decay: null
      beta2: null
      epsilon: null
      optimizer: null
    vector:
      lr_ratio: 1.0
      weight_decay: null
      beta2: null
      epsilon: null
      optimizer: null
    other:
      lr_ratio: 1.0
      weight_decay: null
      beta2: null
      epsilon: null
      optimizer: null
  muon:
    lr_ratio: 1.0
    momentum: 0.95
    iterations: 5
    coefficients: jordan
    neuron_beta: null
    cautious_decay: false
    decay_schedule: constant
    momentum_start: null
    momentum_warmup: 400
    momentum_end: null
  spikes:
    factor: null
    max_skips: 5
    max_rollbacks: 0
objective:
  z_loss: 0.0
  name: next_token
lora:
  rank: null
  alpha: 32.0
  dropout: 0.0
  targets:
  - query
  - key
  - value
  - out
  - gate
  - up
  - down
  trained: []
  load: null
  save_base: false
  quantize: null
  block_size: 64
  local_layers: 0
  local_lr: 1.25e-06
  local_lr_ratio: 1.0
patching:
  entropy_model: null
  entropy_steps: 10000
  entropy_lr: 0.0004
  entropy_on_one_rank: false
  calibration_rows: 256
  max_patches: null
distributed:
  fsdp_type: full_shard
  dp_replicate: 1
  reshard_after_forward: null
  reduce_each_microbatch: null
  tp_size: 1
  async_tp: false
  ep_size: 1
  cp_size: 1
  ulysses_size: null
  pp_size: 1
  pp_schedule: auto
  layers_per_stage: null
  round_stages: up
  stage_layers: null
  compile: false
  fuse_kernels: null
  model_dtype: fp32
  float8: null
  gradient_dtype: fp32
  matmul_allow_tf32: false
  selective_activation_checkpointing: false
  full_activation_checkpointing: false
  recompute_layers: null
  recompute_operations: []
  offload_activations: false
  offload_optimizer: false
  deterministic: false
  timeout_minutes: 30.0
launcher:
  nodes: 1
  gpus_per_node: 1
  env: {}
  max_restarts: 0
  name: local
checkpoint:
  dump:
    every: 10
    keep: 2
  eval:
    every: 3
    keep: 2
eval:
  enabled: true
  harness:
    tasks: []
    limit: null
    num_fewshot: null
    include_path: null
    apply_chat_template: false
    confirm_run_unsafe_code: false
  validation:
    max_steps: 4
  generator:
    max_tokens: 16384
    dtype: auto
    tp_size: 1
    ep_size: 1
    fsdp_type: auto
    draft_tokens: null
    max_seqlen: null
  data_dir: null
  prompts: []
  timeout_minutes: 240
logging:
  freq: 1
  position_freq: 2
  tensorboard: false
  wandb: null
profiling:
  run: false
  ranks: null
  mem_warmup: 100
  mem_steps: 2
  profile_warmup: 102
  profile_steps: 2
stop:
  every_steps: 3
  after_minutes: null
resume:
  accept_changes: false
