# @package _global_
# Shrinks any experiment to seconds on a CPU, with no network.
defaults:
  - /reset/sources@_global_
  - /data/embedded@data
  - /eval/embedded@eval
  - override /launcher: local
  - _self_

steps: 10
epochs: null
tokens: null
flops: null
init_from: null
async_eval_gpus: 1
model:
  dim: 64
  n_layers: 4
  n_heads: 4
  n_kv_heads: null
  head_dim: null
  ffn_dim: null
  multiple_of: 32
  vocab_size: null
  max_seqlen: null
  embedding_dropout: 0
  attention_dropout: 0
  residual_dropout: 0
data:
  seq_len: 128
  batch_size: 2
  global_batch_size: 8
  prefetch_size: 16
  tokenizer: {name: tiktoken, path: "embedded://bpe-1792"}
optim:
  warmup: 2
distributed:
  model_dtype: fp32
  compile: false  # compiling would take longer than the run
  dp_replicate: 1
  tp_size: 1
  ep_size: 1
  cp_size: 1
  ulysses_size: null
  pp_size: 1
  layers_per_stage: null
  stage_layers: null
  recompute_layers: null
launcher:
  nodes: 1
  gpus_per_node: 1
checkpoint:
  dump: {every: 5}
  eval: {every: 10}
eval:
  data_dir: null
  harness: {limit: 8}
  validation: {max_steps: 4}
  generator: {dtype: fp32, tp_size: 1, ep_size: 1}
logging:
  freq: 1

# Settings that depend on the kind of run.
where:
  - key: objective.name
    is: [sft, distill, block_diffusion, dpo, simpo, orm, prm, grpo, ppo, online_dpo]
    set:
      data.sources: {sums: 1}
      data.chat_template: plain
      optim.lr: 1e-3  # for random weights
      eval.harness.tasks: []
      eval.prompts: []
  - key: objective.name
    is: [dpo, simpo, orm]
    set:
      data.sources: {sum_pairs: 1}
  - key: objective.name
    is: [prm]
    set:
      data.sources: {sum_steps: 1}
  - key: objective.name
    is: [dpo, grpo, ppo, online_dpo]
    set:
      objective.reference: null
  - key: objective.name
    is: [grpo, ppo, online_dpo]
    set:
      data.tokenizer: {name: bytes, path: null}  # with which chance finds some right answers
      objective.rollout.max_new_tokens: 24
      objective.rollout.tp_size: 1
      objective.rollout.ep_size: 1
      objective.rollout.gpus: null
  - key: objective.name
    is: [distill]
    set:
      objective.teacher: "untrained:"
  - key: objective.on_policy
    set:
      objective.rollout.max_new_tokens: 24
      objective.rollout.tp_size: 1
      objective.rollout.ep_size: 1
  - key: objective.records
    is: [text]
    set:
      data.sources: {python_docs: 0.25, python_code: 0.75}
      data.chat_template: null
  - key: objective.reward.model
    set:
      objective.reward.model: null
  - key: lora.load
    set:
      lora.load: null
  - key: model.moe
    set:
      model.moe.n_experts: 8
      model.moe.top_k: 2
      model.moe.expert_dim: 32
  - key: model.moe.shared_dim
    set:
      model.moe.shared_dim: 32
  - key: model.moe.top_groups
    set:
      model.moe.n_groups: 4
      model.moe.top_groups: 2
  - key: model.moe.first_dense
    set:
      model.moe.first_dense: 1
  - key: model.moe.dense_layers
    set:
      model.moe.dense_layers: [1]
  - key: model.mixers
    shorten: [model.mixers, model.feed_forwards]
  - key: model.rope_scaling.long_factor  # one for each pair of a head's dimensions
    set:
      model.rope_fraction: 1.0
      model.rope_scaling.short_factor: [1, 1, 1, 1, 1, 1, 1, 1]
      model.rope_scaling.long_factor: [1, 1, 1, 1, 2, 4, 8, 16]
  - key: data.ramp_up
    set:
      data.ramp_up.rows: 4
      data.ramp_up.steps: 2
  - key: model.part_options.mamba2
    set:
      model.part_options.mamba2.n_heads: 8
      model.part_options.mamba2.head_dim: 16
      model.part_options.mamba2.state_dim: 16
      model.part_options.mamba2.n_groups: 1
  - key: model.part_options.gated_deltanet
    set:
      model.part_options.gated_deltanet.n_key_heads: 4
      model.part_options.gated_deltanet.n_value_heads: 4
      model.part_options.gated_deltanet.key_dim: 16
      model.part_options.gated_deltanet.value_dim: 16
  - key: model.part_options.hawk
    set:
      model.part_options.hawk.n_heads: 2
      model.part_options.hawk.width: null
  - key: model.mla
    set:
      model.mla.kv_rank: 16
      model.mla.rope_dim: 8
      model.mla.value_dim: 16
  - key: model.mla.query_rank
    set:
      model.mla.query_rank: 32
  - key: objective.name
    is: [block_diffusion]
    set:
      model.diffusion.canvas_length: 4
      data.pad_to_multiple: 8
  - key: model.moe.branch_norms
    set:
      model.ffn_dim: 32
  - key: model.full_layers
    set:
      model.sliding_window: 12
      model.window_pattern: SF
      model.full_layers.head_dim: 32
      model.full_layers.n_kv_heads: 2
  - key: experiment
    is: [blt_entropy]
    set:
      data.tokenizer: {name: bytes, path: null}
      model.sliding_window: 32
      optim.lr: 3e-3
  - key: model.blt
    set:
      data.tokenizer: {name: bytes, path: null}
      model.n_layers: 2
      model.sliding_window: 32
      model.blt.latent.dim: 96
      model.blt.latent.n_layers: 4
      model.blt.latent.n_heads: 4
      model.blt.entropy.dim: 64
      model.blt.entropy.n_layers: 2
      model.blt.entropy.n_heads: 4
      model.blt.entropy.sliding_window: 32
      model.blt.hash_rows: 1002
      patching.entropy_model: null
      patching.entropy_steps: 30
      patching.entropy_lr: 1e-2
      patching.entropy_on_one_rank: true
      optim.lr: 3e-3
