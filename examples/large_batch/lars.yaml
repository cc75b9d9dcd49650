OPTIMIZER:
  name: LARS
  momentum: 0.9
  eta: 0.01
  weight_decay: 1e-4
  learning_rate:
    name: CustomWarmupCosineDecay
    iter_step: true
    warmup_start_lr: 0
    warmup_epochs: 5
    cosine_base_lr: 1.0    # compare.py tries multiples of this
    max_epoch: 30
