# Doob's h for `reward`, to steer the model that `base` names. For a reward that takes a label, set h.labels.
task: learned-h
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
  scales: [1, 2, 4]
  n: 200
  steps: 20
  sampler: sde
  every: 500
checkpoint:
  every: 500
