lr: 0.1
steps: 50
target: 3.0
