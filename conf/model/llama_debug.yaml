dim: 64
n_layers: 4
n_heads: 4
n_kv_heads: 2
multiple_of: 32
