# CISPO, https://arxiv.org/abs/2506.13585
name: grpo
average: rollout_token
loss: cispo
kl_coef: 0
