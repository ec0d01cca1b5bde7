max_steps: 500
batch_size: 64
lr: 1e-2
