# An epoch of 16 shots a class is 4 updates of batch 8, on any number of ranks.
epochs: &epochs 5
batch_size: 8    # over all ranks

OPTIMIZER:
  name: AdamW
  weight_decay: 0.01
  no_weight_decay_name: bias norm
  grad_clip: {name: ClipGradByGlobalNorm, value: 1.0}
  learning_rate:
    name: CustomWarmupCosineDecay
    iter_step: true
    warmup_start_lr: 2e-6
    warmup_epochs: 0.5
    cosine_base_lr: 2e-5
    max_epoch: *epochs
