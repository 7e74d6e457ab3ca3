# Lingua's Hawk of the size of llama_1b.
dim: 2048
n_layers: 25
mixers: [hawk]
part_options:
  hawk: {n_heads: 22}
