# The model of Megatron-DeepSpeed's AzureML job.
defaults:
  - bloom_560m
  - _self_

# The recipe has 144400, which 96 heads do not divide and which would make 20T parameters.
dim: 14400
n_layers: 80
n_heads: 96
multiple_of: 1
init_base_std: 0.006
embedding_dropout: 0.1  # Megatron's defaults
attention_dropout: 0.1
residual_dropout: 0.1
