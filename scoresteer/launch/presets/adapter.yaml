# Residual adapters on the frozen model that `base` names, for the classes or vectors of the data.
task: adapter
data:
  batch_size: 8
loss:
  weighting: noise
  times: {mean: 0.9, std: 0.9}  # classes are decided at high noise
optimizer: {name: adamw, lr: 5e-4, decay: 0.9}
ema:
  length: 0.1
trainer:
  max_steps: 1000
  log_every_n_steps: 50
  val_check_interval: 2000
evaluation:
  features: classifier
  scales: [1.5, 3, 6]
  n: 100
  steps: 10
checkpoint:
  every: 250
