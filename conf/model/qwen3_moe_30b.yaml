family: qwen3_moe
dim: 2048
n_layers: 48
n_heads: 32
n_kv_heads: 4
head_dim: 128
ffn_dim: 6144
vocab_size: 151936
rope_theta: 1_000_000
norm_eps: 1e-6
qk_norm: head
moe: {n_experts: 128, top_k: 8, expert_dim: 768}
