# A small transformer on the bundled Fashion-MNIST images: a few minutes on two cores, with no download.
data:
  path: bundled:fashion-mnist
  batch_size: 32
model:
  transformer: {width: 64, depth: 2, heads: 2, patch: 4, expansion: 2, local: true, skip: true}
loss:
  times: {mean: -0.3, std: 1.2}  # higher levels learn the classes sooner, but leave grain
optimizer:
  lr: 1e-2
  decay: 0.9
trainer:
  max_steps: 4000
  log_every_n_steps: 50
  val_check_interval: 500
evaluation:
  features: classifier
  scales: [1, 1.25, 1.5, 2, 3]
  n: 1000
  steps: 10
checkpoint:
  every: 500
