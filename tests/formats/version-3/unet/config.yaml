task: dsm
task_digest: null
objective: {}
base: null
base_step: null
base_digest: null
reward: null
pins: {}
seed: 0
data:
  path: shards
  batch_size: 8
  flip: false
  size: null
  channels: null
  conditions: null
  autoencoder: null
  text_encoder: null
  text_length: 77
  validation: null
  fields:
    image: null
    label: cls
    caption: txt
    vector: vector.npy
    control: null
    prompt_image: null
  workers: null
  max_bad: null
  cache_gb: 20.0
model:
  backbone: unet
  transformer:
    width: 384
    depth: 12
    heads: 6
    patch: 2
    expansion: 2.6666666666666665
    dropout: 0.0
    local: false
    skip: false
  unet:
    widths:
    - 8
    - 8
    blocks: 1
    attention:
    - 1
    - 2
    dropout: 0.0
  network: null
  arguments: {}
  digest: null
  bare_condition: false
  schedule: flow
  prediction: velocity
predictor:
  width: 32
  blocks: 1
h:
  temperature: 1.0
  labels: []
  event: false
lora:
  fade: auto
  rank: 16
  alpha: null
  targets: null
  condition_rate: 80.0
  merged: false
adapter:
  fade: auto
  width: 32
  targets: null
  bare_levels: 1
  gains: false
  condition_rate: 10.0
controlnet:
  fade: auto
  control: auto
  factor: 4
ip_adapter:
  fade: auto
  encoder: facebook/dinov2-small
  size: null
finetuning:
  temperature: null
  relative: 0.05
  kl_budget: null
  steps: 10
  visits: 2
  scale: null
  label: null
  full: false
  watch_every: 50
ddpo:
  group: 4
  updates: 3
  clip: 0.2
draft:
  last: null
loss:
  weighting: velocity
  times:
    distribution: logit-normal
    mean: -0.3
    std: 1.2
    min_level: 0.002
  condition_dropout: 0.1
optimizer:
  name: muon
  lr: 0.01
  betas:
  - 0.9
  - 0.99
  weight_decay: 0.0
  clip: 1.0
  warmup: 0.02
  decay: 0.9
ema:
  length: 0.05
  others:
  - 0.1
execution:
  compile: auto
  checkpoint_activations: false
trainer:
  max_steps: 8
  max_time: null
  accelerator: auto
  devices: auto
  num_nodes: auto
  precision: 32-true
  strategy: auto
  accumulate_grad_batches: 1
  log_every_n_steps: 4
  val_check_interval: 500
  enable_progress_bar: true
evaluation:
  n: 9
  steps: 2
  sampler: multistep
  interval: null
  seed: 0
  batch_size: null
  features: classifier
  weights: null
  reference_size: null
  scales:
  - 2.0
  - 3.0
  strengths:
  - 1.0
  step_counts: []
  intervals: []
  ema_lengths: []
  search: false
  every: 8
checkpoint:
  every: 500
  keep: 3
  milestones: 0
wandb:
  mode: disabled
  project: scoresteer
  entity: null
  name: null
  tags: []
slurm:
  nodes: 1
  gpus: null
  cpus: null
  partition: null
  account: null
  time: 04:00:00
  warning: 120
  directives: []
nightly:
  n: null
  gpus: null
  time: 04:00:00
  sigmas: 3.0
  mail: true
