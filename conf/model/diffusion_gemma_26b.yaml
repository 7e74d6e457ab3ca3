family: diffusion_gemma
dim: 2816
n_layers: 30
n_heads: 16
n_kv_heads: 8
head_dim: 256
ffn_dim: 2112
vocab_size: 262144
weight_tying: true
sliding_window: 1024
window_pattern: SSSSSF
full_layers:
  {head_dim: 512, n_kv_heads: 2, rope_theta: 1_000_000, rope_frequency_share: 0.25, values_from_keys: true}
attention_scale: 1
qk_norm: head
value_norm: true
activation: gelu_tanh
norm_eps: 1e-6
post_norms: true
embedding_multiplier: sqrt_dim
logit_softcap: 30
moe: {n_experts: 128, top_k: 8, expert_dim: 704, shared_dim: 2112, branch_norms: true}
diffusion: {canvas_length: 256, canvas_marker: norm, layer_scales: true}
