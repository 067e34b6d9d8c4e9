# A noisy classifier, for classifier guidance of the model that `base` names. The data is by default that run's.
task: classifier
loss:
  times: {mean: 0.4, std: 1.0}  # classes are decided at high noise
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
  scales: [1, 2, 4, 8]
  n: 200
  steps: 20
  every: 500
checkpoint:
  every: 500
