max_steps: 300
OPTIMIZER:
  name: Muon
  learning_rate: {name: WarmupCosine, learning_rate: 1e-2, warmup: 10%}
  weight_decay: 0.1
  one_dim_param_no_weight_decay: true
  grad_clip: 1.0
