# Fine-tune the model that `base` names toward a differentiable `reward`, by backpropagation.
task: draft
data:
  batch_size: 8
loss:
  condition_dropout: 0  # so the base needs no null class
optimizer: {name: adamw, lr: 2e-3, decay: 0.5}
ema:
  length: 0.1
trainer:
  max_steps: 50
  log_every_n_steps: 5
evaluation:
  features: classifier
  scales: [1]  # stands for finetuning.scale
  n: 400
  steps: 10
  sampler: sde
checkpoint:
  every: 20
