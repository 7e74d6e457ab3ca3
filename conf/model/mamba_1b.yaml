# Lingua's Mamba-2 of the size of llama_1b.
dim: 2048
n_layers: 50
mixers: [mamba2]
feed_forwards: [false]
part_options:
  mamba2: {n_heads: 32, conv_bias: false, step_bias: false, initial_rates: [0.01, 2]}
