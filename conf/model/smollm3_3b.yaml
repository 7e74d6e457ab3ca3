family: smollm3
dim: 2048
n_layers: 36
n_heads: 16
n_kv_heads: 4
ffn_dim: 11008
vocab_size: 128256
max_seqlen: 65536
weight_tying: true
rope_theta: 5e6
rope_layers: [true, true, true, false]
norm_eps: 1e-6
