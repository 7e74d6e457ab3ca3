# Learns something in two minutes on two cores.
dim: 128
n_layers: 3
n_heads: 4
multiple_of: 32
weight_tying: true
