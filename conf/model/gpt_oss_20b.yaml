family: gpt_oss
dim: 2880
n_layers: 24
n_heads: 64
n_kv_heads: 8
head_dim: 64
vocab_size: 201088
max_seqlen: 131072
qkv_bias: true
attention_out_bias: true
attention_sinks: true
sliding_window: 128
window_pattern: SF
rope_theta: 150000
rope_scaling: {rope_type: yarn, factor: 32, original_max_position_embeddings: 4096, truncate: false}
moe: {n_experts: 32, top_k: 4, expert_dim: 2880, biases: true, swiglu_limit: 7}
routing: {balance_loss: 0.001}
