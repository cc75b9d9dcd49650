OPTIMIZER:
  name: AdamW
  weight_decay: 0.01
  no_weight_decay_name: bias norm
  grad_clip: {name: ClipGradByGlobalNorm, value: 1.0}
  learning_rate: {name: WarmupLinear, learning_rate: 2e-5, warmup: 10%}
  groups:
    prompt:
      params: ["template.*"]
      learning_rate: {ref: default, scale: 100}
      weight_decay: 0
    embeddings:
      params: ["plm.ernie.embeddings.*"]
      frozen: true
    encoder:
      params: ["plm.*"]
      learning_rate: {ref: default, delay: 2 steps}
      layer_decay: 0.9
