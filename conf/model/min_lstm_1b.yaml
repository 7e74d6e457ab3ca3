# Lingua's minLSTM of the size of llama_1b.
dim: 1920
n_layers: 50
mixers: [min_lstm]
feed_forwards: [false]
part_options:
  min_lstm: {conv_size: 4}
