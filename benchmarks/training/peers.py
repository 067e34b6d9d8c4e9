"""The peers of the time-to-quality benchmark: each library's network and loss, in a bare training loop.

A trained peer is a `Denoiser`, so that the same samplers and feature extractors serve every side.
"""

import copy
import importlib
import math
import os
import sys
import time
from importlib.util import find_spec, module_from_spec

import torch
import torch.nn.functional as F

from scoresteer.diffusion.denoiser import NetworkDenoiser
from scoresteer.diffusion.schedules import EDM, Discrete
from scoresteer.networks.hardware import prepare_for_sampling, reduced_dtype
from scoresteer.pixels import from_pixels


class Peer(NetworkDenoiser):
    def labels(self, condition, x):
        """The null label, -1 or none at all, is the last embedding."""
        null = len(self.classes)
        return x.new_full((len(x),), null).long() if condition is None else condition % (null + 1)


class DiffusersUNet(Peer):
    """`UNet2DModel` on cosine betas. It predicts the velocity, which learns sooner than its default noise."""

    def __init__(self, shape, classes, widths):
        import diffusers

        network = diffusers.UNet2DModel(
            sample_size=shape[1],
            in_channels=shape[0],
            out_channels=shape[0],
            block_out_channels=widths,
            layers_per_block=1,
            down_block_types=("DownBlock2D",) * len(widths),
            up_block_types=("UpBlock2D",) * len(widths),
            norm_num_groups=8,
            attention_head_dim=None,
            num_class_embeds=len(classes) + 1,
        ).to(memory_format=torch.channels_last)
        self.scheduler = diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2")
        super().__init__(network, shape, Discrete(tuple(self.scheduler.betas.tolist())), "velocity", classes)

    def output(self, x, t, condition):
        return self.network(x, (t - 1).float().to(x.device).expand(len(x)), self.labels(condition, x)).sample

    def loss(self, x, labels):
        noise = torch.randn_like(x)
        t = torch.randint(1000, (len(x),), device=x.device)
        output = self.network(self.scheduler.add_noise(x, noise, t), t, labels).sample
        return F.mse_loss(output.float(), self.scheduler.get_velocity(x, noise, t))

    def groups(self, lr):
        return [{"params": list(self.parameters()), "lr": lr}]


def k_diffusion(name):
    """Return one of its modules, without its `__init__`, which imports CLIP and other evaluation tools."""
    os.environ.setdefault("K_DIFFUSION_USE_COMPILE", "1" if torch.cuda.is_available() else "0")
    if "k_diffusion" not in sys.modules:
        spec = find_spec("k_diffusion")
        if spec is None:
            sys.exit("This benchmark needs k-diffusion: pip install --no-deps k-diffusion dctorch")
        sys.modules["k_diffusion"] = module_from_spec(spec)
    return importlib.import_module(f"k_diffusion.{name}")


class KDiffusionTransformer(Peer):
    """Its image transformer, with its own preconditioning, loss weightings and cosine noise levels."""

    SIGMA_DATA = 0.6

    def __init__(self, shape, classes, width, depth, weighting="soft-min-snr"):
        inner = k_diffusion("models").ImageTransformerDenoiserModelV1(
            depth, width, 2 * width, shape[0], shape[0], (4, 4), len(classes) + 1
        )
        network = k_diffusion("layers").Denoiser(inner, self.SIGMA_DATA, weighting)
        super().__init__(network, shape, EDM(80.0), "clean", classes)

    def output(self, x, t, condition):
        return self.network(x, t.to(x).expand(len(x)), class_cond=self.labels(condition, x))

    def loss(self, x, labels):
        side = self.shape[1]
        sigma = k_diffusion("utils").rand_cosine_interpolated(
            [len(x)], side, min(side, 32), side, self.SIGMA_DATA, 1e-2, 80, x.device
        )
        return self.network.loss(x, torch.randn_like(x), sigma, class_cond=labels).mean()

    def groups(self, lr):
        return self.network.inner_model.param_groups(lr)


PEERS = {"diffusers": DiffusersUNet, "k-diffusion": KDiffusionTransformer}


def for_sampling(model):
    prepare_for_sampling(model, "auto", model.device)
    return model


def train(name, images, labels, classes, seconds, lr, batch, seed=0, **size):
    """Return the EMA model after `seconds` of fused AdamW with warm-up, linear decay and clipping.

    The images are on the device already. bfloat16 is used wherever the hardware has it.
    """
    torch.manual_seed(seed)
    device = images.device
    model = PEERS[name](tuple(images.shape[1:]), classes, **size).to(device)
    ema = copy.deepcopy(model).eval().requires_grad_(False)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(model.groups(lr), betas=(0.9, 0.99), weight_decay=1e-4, fused=True)
    peaks = [group["lr"] for group in optimizer.param_groups]
    averaged = list(ema.parameters())
    dtype = reduced_dtype("auto", device)
    step = 0
    start = time.perf_counter()
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        step += 1
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * min(step / 30, 1, (1 - progress) / 0.8)
        rows = torch.randint(len(images), (batch,), device=device)
        y = labels[rows].masked_fill(torch.rand(batch, device=device) < 0.1, len(classes))
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = model.loss(from_pixels(images[rows]), y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(averaged, weights, 1 - math.pow(1 - 1 / step, 18))
    return ema
