family: mixtral
dim: 4096
n_layers: 32
n_heads: 32
n_kv_heads: 8
ffn_dim: 14336
vocab_size: 32000
rope_theta: 1_000_000
moe: {n_experts: 8, top_k: 2}
