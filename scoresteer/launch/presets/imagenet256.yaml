# A transformer of DiT-XL/2's size on ImageNet's VAE latents. Give data.path, best packed with the latents:
#   scoresteer pack SOURCE --out SHARDS --size 256 --autoencoder stabilityai/sd-vae-ft-mse --flip
data:
  batch_size: 256
  size: 256
  flip: true
  autoencoder: stabilityai/sd-vae-ft-mse
model:
  transformer: {width: 1152, depth: 28, heads: 16, patch: 2}
optimizer:
  lr: 3e-4
  weight_decay: 0.01
trainer:
  max_steps: 400000
evaluation:
  scales: [1, 1.25, 1.5, 2, 3]
  steps: 32
  every: 50000
checkpoint:
  every: 5000
