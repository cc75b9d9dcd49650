max_steps: 300
OPTIMIZER:
  name: ScheduleFreeAdamW
  learning_rate: {name: ConstScheduleWithWarmup, learning_rate: 5e-3, warmup: 10%}
  weight_decay: 0.1
  one_dim_param_no_weight_decay: true
  grad_clip: 1.0
