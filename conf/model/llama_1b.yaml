# Lingua's "1B" baseline: 1.28B parameters in its blocks.
dim: 2048
n_layers: 25
n_heads: 16
