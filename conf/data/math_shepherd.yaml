# Solutions, with a label for each step.
root_dir: hf://datasets
sources:
  trl-lib/math_shepherd: 1
seq_len: 1024
