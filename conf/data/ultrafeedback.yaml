# Pairs of replies, of which a model preferred one.
root_dir: hf://datasets
sources:
  trl-lib/ultrafeedback_binarized: 1
seq_len: 2048
