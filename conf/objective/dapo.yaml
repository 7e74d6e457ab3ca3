# DAPO, https://arxiv.org/abs/2503.14476
name: grpo
average: rollout_token
clip_high: 0.28
kl_coef: 0
resample_rounds: 3
reward: {overlong_share: 0.2}
