family: minimax_m2
dim: 3072
n_layers: 62
n_heads: 48
n_kv_heads: 8
head_dim: 128
ffn_dim: 1536
vocab_size: 200064
rope_theta: 5_000_000
rope_fraction: 0.5
norm_eps: 1e-6
qk_norm: projection
moe: {n_experts: 256, top_k: 8, scoring: sigmoid, selection_bias: true}
