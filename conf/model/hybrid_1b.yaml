# The blocks of Qwen3.5, at the size of llama_1b: three of Gated DeltaNet for each of attention.
family: qwen3_5_text
dim: 2048
n_layers: 24
mixers: [gated_deltanet, gated_deltanet, gated_deltanet, attention]
n_heads: 8
n_kv_heads: 2
head_dim: 256
attention_gate: true
qk_norm: head
rope_fraction: 0.25
norm_offset: true
norm_eps: 1e-6
