# The optimizers of +experiment=fast_lm: Muon for the blocks' matrices, a sparse Adagrad for the
# tables, and AdamW for the head and the scalars. optim.lr scales all of their rates.
name: muon
lr: derived
beta1: derived
beta2: 0.995
epsilon: 1e-10
weight_decay: derived  # of the blocks' matrices alone
clip: null

scheduler: wsd
warmup: 0  # Each block starts as the identity, and so needs none.
decay_fraction: 0.65
lr_min_ratio: 0.05

roles:
  embedding: {optimizer: sparse_adagrad, lr_ratio: 80, epsilon: derived, weight_decay: 0}
  readout: {weight_decay: 0}
  # At first the norms cancel the residual scalars. Without this epsilon, AdamW would take the
  # rounding errors in their gradients for a signal, and the run would depend on its layout.
  vector: {lr_ratio: 4, epsilon: 1e-4, weight_decay: 0}
  other: {lr_ratio: 4, weight_decay: 0}
muon:
  lr_ratio: 0.5
  coefficients: polar_express
  iterations: derived
  neuron_beta: 0.9
  cautious_decay: true
  decay_schedule: cosine
  momentum: 0.96
  momentum_start: 0.82
  momentum_warmup: 600
  momentum_end: 0.85
