# GSPO, https://arxiv.org/abs/2507.18071
name: grpo
average: sequence
ratio_level: sequence
clip: 3e-4
clip_high: 4e-4
kl_coef: 0
