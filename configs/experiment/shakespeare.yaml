# @package _global_
# The size that nanoGPT publishes for a CPU. Give it the text: dataset.path=tinyshakespeare.txt
defaults:
  - override /dataset: shakespeare
  - override /model: gpt

model:
  layers: 4
  heads: 4
  width: 128
  dropout: 0.0

training:
  max_steps: 2000
  batch_size: 12
  lr: 1e-3
  min_lr_ratio: 0.1
  warmup_steps: 100
  optimizer:
    betas: [0.9, 0.99]
    weight_decay: 0.1
