# A predictor of clean images' labels or vectors, for universal guidance of the model that `base` names.
task: predictor
predictor:
  width: 16  # for small images on a CPU; raise it and the budget for larger ones
optimizer:
  lr: 6e-3
  decay: 0.8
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
