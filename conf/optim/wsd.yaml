# For short runs of small models.
lr: 4e-3
scheduler: wsd
warmup: 30
decay_fraction: 0.4
lr_min_ratio: 0.02
