# Fine-tune the model that `base` names toward p(x) exp(reward / lambda) / Z, for a differentiable `reward`.
task: adjoint
data:
  batch_size: 8
finetuning:
  relative: 0.5  # the tilt itself leaves the data at lower values
  steps: 20
  visits: 5
  scale: 1  # under guidance the target is no longer exact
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
  sampler: multistep
checkpoint:
  every: 20
