# A U-Net of ADM's size for ImageNet at 64 pixels, on 600 million images. Give data.path.
data:
  batch_size: 2048
  size: 64
model:
  backbone: unet
  unet: {widths: [192, 384, 576, 768], blocks: 3, attention: [1, 2, 3], dropout: 0.1}
loss:
  times: {mean: -0.8, std: 1.6}
optimizer:
  lr: 5e-4
  weight_decay: 0.01
trainer:
  max_steps: 300000
evaluation:
  scales: [1, 1.1, 1.25, 1.5, 2]
  every: 25000
checkpoint:
  every: 5000
