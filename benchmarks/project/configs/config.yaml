defaults:
  - snaplaunch
  - _self_
  - override model: mlp
  - override dataset: noise

training:
  batch_size: 32
  clip_grad_norm: null
