# Qwen1.5-MoE-A2.7B.
family: qwen2_moe
dim: 2048
n_layers: 24
n_heads: 16
ffn_dim: 5632
vocab_size: 151936
rope_theta: 1_000_000
norm_eps: 1e-6
qkv_bias: true
moe: {n_experts: 60, top_k: 4, expert_dim: 1408, normalize: false, shared_dim: 5632, shared_gate: true}
