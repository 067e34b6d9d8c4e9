"""Pretrained latent models: DiT (Peebles and Xie, 2023) and Stable Diffusion (Rombach et al., 2022)."""

from typing import Any

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition, fields
from scoresteer.diffusion.denoiser import NetworkDenoiser, distinct
from scoresteer.diffusion.schedules import Discrete
from scoresteer.errors import UserError
from scoresteer.networks.model import Model
from scoresteer.networks.text import TextEncoder
from scoresteer.settings.model import Signature


def timesteps(t: Tensor, x: Tensor) -> Tensor:
    """diffusers' (B,) timesteps, as float32: a Python float is truncated, and bfloat16 is too coarse."""
    step = (t - 1).clamp(min=0).float()
    return step if step.ndim else step.new_full((len(x),), step.item(), device=x.device)


class Latent(Model):
    """A `Model` around a network that is already there."""

    network: Any
    has_null = True

    def __init__(self, network: Any, schedule: Discrete, prediction: str, signature: Signature) -> None:
        NetworkDenoiser.__init__(self, network, signature.shape, schedule, prediction, signature.classes)
        self.signature, self.conditions = signature, signature.conditions


class DiT(Latent):
    """A `DiTTransformer2DModel`. The last row of its class table is the null class."""

    usual_scale = 4.0

    def __init__(self, network: Any, schedule: Discrete, prediction: str, vae: str, names: Any) -> None:
        config = network.config
        classes = distinct(
            [(names or {}).get(str(k), str(k)).split(",")[0] for k in range(config.num_embeds_ada_norm)]
        )
        shape = config.in_channels, config.sample_size, config.sample_size
        signature = Signature(shape=shape, classes=tuple(classes), conditions=("label",), autoencoder=vae)
        super().__init__(network, schedule, prediction, signature)

    def output(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        label = fields(condition).get("label", x.new_full((len(x),), -1, dtype=torch.int64))
        output = self.network(x, timesteps(t, x), label % (len(self.classes) + 1)).sample
        return output[:, : x.shape[1]]  # further channels are a learned variance


class StableDiffusion(Latent):
    """The U-Net of Stable Diffusion 1.x or 2.x. Its null condition is the empty caption."""

    empty: Tensor
    resizable = True
    usual_scale = 7.5
    finetuning_scale = 5.0

    def __init__(self, network: Any, schedule: Discrete, prediction: str, vae: str, text: str) -> None:
        config, empty = network.config, TextEncoder(text).states([""])
        if config.in_channels != config.out_channels or config.time_cond_proj_dim:
            raise UserError("This U-Net takes more than a noisy latent and text. Give a text-to-image model.")
        size = (config.sample_size,) * 2 if isinstance(config.sample_size, int) else config.sample_size
        signature = Signature(
            shape=(config.in_channels, *size),
            conditions=("text",),
            text_length=empty.shape[1],
            text_dim=empty.shape[2],
            autoencoder=vae,
            text_encoder=text,
        )
        super().__init__(network, schedule, prediction, signature)
        self.register_buffer("empty", empty, persistent=False)

    def output(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        text = fields(condition).get("text", self.empty.expand(len(x), -1, -1))
        return self.network(x, timesteps(t, x), torch.where(text.isnan(), self.empty, text)).sample
