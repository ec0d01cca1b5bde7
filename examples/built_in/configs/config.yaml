defaults:
  - snaplaunch
  - _self_
  - override model: mlp
  - override dataset: sine

frequency: 3 # a key of this project's own

training:
  max_steps: 400
  batch_size: 32
  lr: 3e-2
  loss:
    _target_: torch.nn.MSELoss
  metrics:
    error:
      _target_: curves.mean_error
