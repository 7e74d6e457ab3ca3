dim: 768
n_layers: 14
n_heads: 12
sliding_window: 512
