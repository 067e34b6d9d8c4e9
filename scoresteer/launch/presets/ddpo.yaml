task: ddpo
data:
  batch_size: 32
optimizer: {name: adamw, lr: 1e-3, decay: 0.5}
ema:
  length: 0.1
trainer:
  max_steps: 100
  log_every_n_steps: 5
evaluation:
  features: classifier
  scales: [1]
  n: 400
  steps: 10
checkpoint:
  every: 25
