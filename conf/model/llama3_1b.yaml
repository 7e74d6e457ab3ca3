# Llama 3.2's smallest.
family: llama
dim: 2048
n_layers: 16
n_heads: 32
n_kv_heads: 8
ffn_dim: 8192
vocab_size: 128256
weight_tying: true
rope_theta: 500_000
rope_scaling: {rope_type: llama3, factor: 32, original_max_position_embeddings: 8192}
