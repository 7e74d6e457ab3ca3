# Each context with its right ending, which alone is supervised. The validation split is held out.
root_dir: hf://datasets
sources:
  Rowan/hellaswag: 1
seq_len: 320
