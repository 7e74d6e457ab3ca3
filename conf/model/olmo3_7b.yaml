# Before its context was extended.
family: olmo3
dim: 4096
n_layers: 32
n_heads: 32
ffn_dim: 11008
vocab_size: 100278
max_seqlen: 8192
rope_theta: 5e5
norm_eps: 1e-6
pre_norms: false
post_norms: true
qk_norm: projection
sliding_window: 4096
window_pattern: SSSF
