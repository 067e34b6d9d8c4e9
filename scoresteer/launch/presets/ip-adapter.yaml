# An IP-Adapter for the frozen model that `base` names. Prompts are the shards' own, or else the images themselves.
task: ip-adapter
data:
  batch_size: 32
loss:
  times: {mean: 0.5, std: 1.2}
optimizer: {lr: 3e-3, decay: 0.9}
trainer:
  max_steps: 1000
  log_every_n_steps: 50
  val_check_interval: 500
evaluation:
  features: classifier
  scales: [1, 2, 3]
  n: 200
  steps: 10
checkpoint:
  every: 250
