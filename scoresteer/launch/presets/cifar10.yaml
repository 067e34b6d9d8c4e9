# A U-Net of the usual size for CIFAR-10, on 100 million images. Give data.path.
data:
  batch_size: 512
  flip: true
model:
  backbone: unet
  unet: {widths: [128, 256, 256], blocks: 3, attention: [1], dropout: 0.15}
loss:
  times: {mean: -1.0, std: 1.2}
optimizer:
  lr: 1e-3
  weight_decay: 0.01
trainer:
  max_steps: 200000
evaluation:
  scales: [1, 1.1, 1.25, 1.5, 2]
  every: 20000
nightly:
  n: 50000
checkpoint:
  every: 5000
