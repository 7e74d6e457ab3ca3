root_dir: data/shuffled
sources:
  dclm_baseline_1.0: 100.0
seq_len: 4096
batch_size: 4
prefetch_size: 1024
tokenizer:
  name: tiktoken
  path: tokenizers/cl_toplang_128k.tiktoken
