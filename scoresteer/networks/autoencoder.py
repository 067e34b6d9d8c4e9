"""The frozen VAE of a latent diffusion model (Rombach et al., 2022)."""

import torch
from torch import Tensor

from scoresteer.errors import UserError, require
from scoresteer.networks.frozen import Frozen
from scoresteer.networks.hub import address

DECODED_AT_ONCE = 2**14  # latent positions: 16 images of 256 pixels, whose activations take gigabytes


class Autoencoder(Frozen):
    """A diffusers `AutoencoderKL`, from a folder, a hub id, or `owner/model/subfolder`.

    Latents are scaled, z = (posterior - shift) * scale, to a variance near 1.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        diffusers = require("diffusers", "pretrained")
        root, subfolder, revision = address(self.name)
        with self.loading("autoencoder"):
            self.vae, report = diffusers.AutoencoderKL.from_pretrained(
                root,
                subfolder=subfolder or None,
                revision=revision,
                use_safetensors=True,
                output_loading_info=True,
            )
            if report["missing_keys"]:
                raise ValueError("its weights are not those of an AutoencoderKL")
        self.vae.to(memory_format=torch.channels_last)
        self.scale, self.shift = self.vae.config.scaling_factor, self.vae.config.shift_factor or 0.0

    def latent_shape(self, size: tuple[int, int]) -> tuple[int, int, int]:
        """(C, h, w) for images of `size` (H, W)."""
        factor = 2 ** (len(self.vae.config.block_out_channels) - 1)
        if size[0] % factor or size[1] % factor:
            raise UserError(
                f"{self.name} needs an image size that divides by {factor}, not {size[0]}x{size[1]}."
            )
        return self.vae.config.latent_channels, size[0] // factor, size[1] // factor

    def posterior(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of the scaled latents of (B, 1 or 3, H, W) pixels in [-1, 1]."""
        law = self.vae.encode(pixels.expand(-1, 3, -1, -1)).latent_dist
        return (law.mean.float() - self.shift) * self.scale, law.std.float() * self.scale

    def encode(self, pixels: Tensor, noise: Tensor | None = None) -> Tensor:
        """mean + std * noise; without `noise`, the mean."""
        mean, std = self.posterior(pixels)
        return (mean if noise is None else mean + std * noise).contiguous()

    def decode(self, latents: Tensor) -> Tensor:
        """(B, 3, H, W) pixels in [-1, 1], differentiable in `latents`."""
        parts = (latents / self.scale + self.shift).split(
            max(1, DECODED_AT_ONCE // latents.shape[2:].numel())
        )
        return torch.cat([self.vae.decode(part).sample for part in parts]).float().clamp(-1, 1).contiguous()
