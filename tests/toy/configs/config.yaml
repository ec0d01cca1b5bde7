defaults:
  - snaplaunch
  - _self_
  - override model: net
  - override dataset: points

training:
  max_steps: 20
  batch_size: 16
  lr: 1e-2
  warmup_steps: 3
  log_every: 1
  val_every: 10
  checkpoint_every: 5
  optimizer:
    betas: [0.8, 0.95]
