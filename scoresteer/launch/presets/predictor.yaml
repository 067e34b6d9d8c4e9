# A predictor of clean images' labels or vectors, for universal guidance of the model that `base` names.
task: predictor
optimizer:
  lr: 3e-3
trainer:
  max_steps: 1000
  log_every_n_steps: 50
  val_check_interval: 500
evaluation:
  features: classifier
  scales: [0.5, 1, 2, 4]
  n: 200
  steps: 20
  every: 500
checkpoint:
  every: 500
