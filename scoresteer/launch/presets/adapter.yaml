# Residual adapters on the frozen model that `base` names, for the classes or vectors of the data.
task: adapter
adapter: {bare_levels: 2, gains: true}
data:
  batch_size: 16
loss:
  weighting: velocity  # under `noise`, high levels would give almost no gradient
  times: {mean: 0.85, std: 0.6}  # classes are decided at the levels 1 to 8
  condition_dropout: 0.05
optimizer: {name: adamw, lr: 7e-4, decay: 0.9}
ema:
  length: 0.1
trainer:
  max_steps: 1000
  log_every_n_steps: 50
  val_check_interval: 2000
evaluation:
  features: classifier
  scales: [1.5, 4, 8]
  n: 100
  steps: 12
  sampler: sde
  interval: [0.8, 5]  # above it, strong guidance only saturates colours
checkpoint:
  every: 250
