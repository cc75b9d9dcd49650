OPTIMIZER:
  name: Momentum
  momentum: 0.9
  weight_decay: 1e-4
  one_dim_param_no_weight_decay: true
  learning_rate:
    name: CustomWarmupCosineDecay
    iter_step: true
    warmup_start_lr: 0
    warmup_epochs: 5
    cosine_base_lr: 0.1    # compare.py tries multiples of this
    max_epoch: 30
