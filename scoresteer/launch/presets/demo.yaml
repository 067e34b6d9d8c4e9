# A small transformer on the bundled Fashion-MNIST images: a few minutes on two cores, with no download.
data:
  path: bundled:fashion-mnist
  batch_size: 64
model:
  transformer: {width: 96, depth: 3, heads: 3, patch: 4, expansion: 2}
optimizer:
  lr: 1.5e-2
  decay: 0.9
trainer:
  max_steps: 1600
  log_every_n_steps: 25
  val_check_interval: 250
evaluation:
  features: classifier
  scales: [1, 1.25, 1.5, 2, 3]
  n: 1000
  steps: 10
checkpoint:
  every: 250
