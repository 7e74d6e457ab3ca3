# @package _global_
# Lingua's fastRNN baselines, on the data of large_lm. Also model=min_lstm_1b or model=hawk_1b.
defaults:
  - large_lm
  - override /model: min_gru_1b
  - _self_

name: fast_rnn
data:
  seq_len: 2048
  batch_size: 8
  global_batch_size: 512
optim:
  clip: 10
distributed:
  selective_activation_checkpointing: true  # The states of all tokens would not fit.
