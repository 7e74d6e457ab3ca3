family: blt
dim: 1024
n_layers: 9
n_heads: 16
sliding_window: 512
rope_theta: 500_000
blt:
  latent: {dim: 2048, n_layers: 25, n_heads: 16}
  entropy: {dim: 768, n_layers: 14, n_heads: 12, rope_theta: 10_000}
