seed: 0
lr: 0.01
width: 32
epochs: 5
