# The released BLOOM.
defaults:
  - bloom_560m
  - _self_

dim: 14336
n_layers: 70
n_heads: 112
init_base_std: 0.0048
