family: qwen3_next
dim: 2048
n_layers: 48
mixers: [gated_deltanet, gated_deltanet, gated_deltanet, attention]
part_options:
  gated_deltanet: {n_key_heads: 16, n_value_heads: 32, key_dim: 128, value_dim: 128}
n_heads: 16
n_kv_heads: 2
head_dim: 256
attention_gate: true
qk_norm: head
vocab_size: 151936
max_seqlen: 262144
rope_theta: 1e7
rope_fraction: 0.25
norm_eps: 1e-6
norm_offset: true
moe: {n_experts: 512, top_k: 10, expert_dim: 512, shared_dim: 512, shared_gate: true}
routing: {balance_loss: 0.001}
