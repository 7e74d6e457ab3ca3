family: deepseek_v3
dim: 7168
n_layers: 61
n_heads: 128
head_dim: 192
ffn_dim: 18432
vocab_size: 129280
norm_eps: 1e-6
attention_scale: 0.1352337788608801  # (1 + 0.1 ln 40)^2 / sqrt(192), for YaRN
rope_scaling: {rope_type: yarn, factor: 40, original_max_position_embeddings: 4096, mscale: 1, mscale_all_dim: 1}
mla: {kv_rank: 512, query_rank: 1536, rope_dim: 64, value_dim: 128}
moe:
  n_experts: 256
  top_k: 8
  expert_dim: 2048
  scoring: sigmoid
  selection_bias: true
  scale: 2.5
  n_groups: 8
  top_groups: 4
  shared_dim: 2048
  first_dense: 3
