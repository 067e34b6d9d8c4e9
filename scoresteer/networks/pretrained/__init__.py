"""Denoisers from diffusers pipelines. Each family is one file here, and one line in `FAMILIES`."""

from pathlib import Path

from scoresteer.errors import UserError
from scoresteer.networks.pretrained.dit import DiT
from scoresteer.networks.pretrained.family import Pretrained
from scoresteer.networks.pretrained.pipeline import Pipeline
from scoresteer.networks.pretrained.stable_diffusion import StableDiffusion
from scoresteer.networks.pretrained.unet2d import UNet2D

FAMILIES: list[type[Pretrained]] = [
    UNet2D,
    DiT,
    StableDiffusion,
]


def family_of(pipeline: Pipeline) -> type[Pretrained]:
    """Return the family that has just the pipeline's components."""
    found = pipeline.component_classes()
    for family in FAMILIES:
        if any(found == sorted(classes) for classes in family.components):
            return family
    supported = "; ".join(" with ".join(family.components[0]) for family in FAMILIES)
    raise UserError(f"{pipeline.name} is a pipeline of {', '.join(found)}. Those that load are: {supported}.")


def load_pretrained(name: str | Path) -> Pretrained:
    """Return the frozen denoiser of a pipeline's folder or hub id. Only JSON and safetensors are read."""
    pipeline = Pipeline(name)
    return family_of(pipeline).from_pipeline(pipeline).requires_grad_(False).eval()
