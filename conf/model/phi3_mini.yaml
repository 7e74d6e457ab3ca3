family: phi3
dim: 3072
n_layers: 32
n_heads: 32
ffn_dim: 8192
vocab_size: 32064
sliding_window: 2047
