# Dr. GRPO, https://arxiv.org/abs/2503.20783
name: grpo
average: max_length
whiten: false
kl_coef: 0
