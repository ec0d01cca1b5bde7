# @package _global_
defaults:
  - override /dataset: fashion_mnist
  - override /model: convnet

procs_per_node: 2

training:
  max_steps: 4000 # about 8.5 epochs
  batch_size: 128
  lr: 3e-3
  min_lr_ratio: 0.01
  warmup_steps: 200
  clip_grad_norm: null
  optimizer:
    weight_decay: 0.05
  metrics:
    accuracy:
      _target_: snaplaunch.tasks.convnet.accuracy
  monitor: val/accuracy
  monitor_mode: max
  log_every: 50
