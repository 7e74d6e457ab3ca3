# Worked problems of arithmetic. The test split is held out.
root_dir: hf://datasets
sources:
  openai/gsm8k/main: 1
seq_len: 1024
