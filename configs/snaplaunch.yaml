# The groups, and the defaults that depend on other keys. `experiment=NAME` is laid over them all.
# `launch.py --cfg job` shows every key, and docs/configuration.md explains them.
defaults:
  - _self_
  - env: local
  - model: gpt
  - dataset: pydoc
  - training: default

experiment_name: ${dataset.name}_${model.name}_${exp_suffix}
git_hash: ${snaplaunch.git_hash:${env.project_path}}
experiments_dir: ${env.project_path}/experiments
project_release_dir: ${experiments_dir}/${experiment_name}-${git_hash}

procs_per_node: ${snaplaunch.ranks:${num_gpus}} # one for each GPU, else one
device: ${snaplaunch.device:${num_gpus}} # cuda if there are GPUs, else cpu

env:
  project_path: ${snaplaunch.project:} # the git checkout around you, else the current folder

training:
  decay_steps: ${training.max_steps} # fixed at launch, so extending a run keeps its schedule
