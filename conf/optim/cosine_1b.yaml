lr: 3e-3
weight_decay: 0.033
warmup: 5000
lr_min_ratio: 1e-6
