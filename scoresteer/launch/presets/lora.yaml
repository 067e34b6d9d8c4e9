# LoRA on the frozen model that `base` names. It learns the data's classes or vectors if the base lacks them.
task: lora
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
  scales: [1.5, 4, 8]
  n: 100
  steps: 12
  sampler: sde
  interval: [0.8, 5]  # above it, strong guidance only saturates colours
checkpoint:
  every: 250
