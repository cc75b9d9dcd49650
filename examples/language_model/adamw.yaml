max_steps: 300
OPTIMIZER:
  name: AdamW
  learning_rate: {name: WarmupCosine, learning_rate: 5e-3, warmup: 10%}
  weight_decay: 0.1
  one_dim_param_no_weight_decay: true
  grad_clip: 1.0
