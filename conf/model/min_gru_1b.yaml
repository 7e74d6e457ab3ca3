# Lingua's minGRU of the size of llama_1b.
dim: 2048
n_layers: 50
mixers: [min_gru]
feed_forwards: [false]
part_options:
  min_gru: {conv_size: 4}
