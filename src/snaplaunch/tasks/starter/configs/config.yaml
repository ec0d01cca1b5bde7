# Extends snaplaunch's config. `snaplaunch launch --cfg job` shows every key.
defaults:
  - snaplaunch
  - _self_
  - override model: starter
  - override dataset: starter

training:
  max_steps: 500
  batch_size: 64
  lr: 1e-2
