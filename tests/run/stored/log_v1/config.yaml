# paddle_lr run: {"format": 1, "num_iters": 6, "global_batch_size": 2, "best": null, "checksum": "181504a4"}
max_steps: 104
OPTIMIZER:
  name: Momentum
  learning_rate:
    name: WarmupCosine
    learning_rate: 0.1
    warmup: 1
  groups:
    bias:
      params: bias
      learning_rate:
        ref: default
        scale: 2
