max_steps: 1500
batch_size: 16
lr: 2e-3
warmup_steps: 100
clip_grad_norm: 1.0
