lr: 5e-5
scheduler: linear
warmup: 0  # a small set may have only a few steps
lr_min_ratio: 0
weight_decay: 0
beta2: 0.999
