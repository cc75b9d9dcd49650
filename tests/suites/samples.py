"""A whole file in each dialect, without mistakes."""

WHOLE_FILES = {
    "ours": """\
epochs: 10
OPTIMIZER:
  name: AdamW
  learning_rate: {name: WarmupCosine, learning_rate: 0.1, warmup: 10%}
  groups:
    head: {params: bias, learning_rate: {ref: default, scale: 10}}
""",
    "PaddleClas": """\
Global:
  epochs: 10
Optimizer:
  name: Momentum
  momentum: 0.8
  lr:
    name: Cosine
    learning_rate: 0.1
    warmup_epoch: 2
  regularizer: {name: L2, coeff: 1e-4}
""",
    "PaddleOCR": """\
Global:
  epoch_num: 10
Optimizer:
  name: Adam
  clip_norm: 5
  lr:
    name: Piecewise
    decay_epochs: [4, 6]
    values: [0.1, 0.01, 0.001]
    warmup_epoch: 1
""",
    "PaddleDetection": """\
epoch: 10
LearningRate:
  base_lr: 0.1
  schedulers:
  - !PiecewiseDecay
    gamma: 0.1
    milestones: [6, 8]
  - !LinearWarmup
    start_factor: 0.5
    steps: 10
OptimizerBuilder:
  optimizer: {type: Momentum, momentum: 0.8}
""",
    "PaddleSeg": """\
iters: 100
optimizer:
  type: SGD
  momentum: 0.8
lr_scheduler:
  type: PolynomialDecay
  learning_rate: 0.1
  end_lr: 0
  power: 1.0
  warmup_iters: 20
  warmup_start_lr: 0.01
""",
}
