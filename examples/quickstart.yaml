max_steps: 10
OPTIMIZER:
  name: AdamW
  weight_decay: 0.01
  one_dim_param_no_weight_decay: true
  grad_clip: {name: ClipGradByGlobalNorm, value: 1.0}
  learning_rate:
    name: LinearWarmup
    iter_step: true
    warmup_steps: 2
    start_lr: 0
    end_lr: 2e-1
    learning_rate: {name: CosineAnnealingDecay, learning_rate: 2e-1, T_max: 8}
