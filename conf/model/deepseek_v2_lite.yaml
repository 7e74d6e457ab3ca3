# Before its context was extended.
family: deepseek_v2
dim: 2048
n_layers: 27
n_heads: 16
head_dim: 192
ffn_dim: 10944
vocab_size: 102400
max_seqlen: 4096
norm_eps: 1e-6
mla: {kv_rank: 512, rope_dim: 64, value_dim: 128}
moe: {n_experts: 64, top_k: 6, expert_dim: 1408, shared_dim: 2816, normalize: false, first_dense: 1}
routing: {balance_loss: 0.001}
