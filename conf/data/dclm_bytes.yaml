root_dir: data/shuffled
sources:
  dclm_baseline_1.0: 1
doc_masking: true
