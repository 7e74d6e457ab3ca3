# The model of +experiment=fast_lm. bytelatent/config/scaling.py has the laws for what is derived.
n_layers: 4
dim: derived
n_heads: derived
vocab_multiple_of: 64

activation: relu2
ffn_gated: false
multiple_of: 4
norm_gains: false
norm_eps: 1e-6
embedding_norm: true
qk_norm: head
attention_scale: derived
rope_theta: 100_000
sliding_window: derived
window_pattern: derived
logit_softcap: derived

value_embedding_every: 2
residual_scalars: true
smear: true
bigram_rows: derived

init_zero_outputs: true
init_embedding_std: 0.2
init_head_std: 0.01
