# Three sizes of the default model:  snaplaunch launch series=examples/series.yaml
# Choose some with 'sweep.only=[small,deep]', or cross them with a sweep: training.seed=0,1
common_args:
  model: gpt
  dataset: pydoc
  training.max_steps: 300

experiments:
  small:
    model.width: 64
  wide:
    model.width: 192
    training.lr: 1e-3
  deep:
    - model.width=64
    - model.layers=6
