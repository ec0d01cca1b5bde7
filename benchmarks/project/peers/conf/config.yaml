lr: 0.001
dora:
  git_save: true
