"""Rewards of very different sizes, for the fine-tuning benchmarks. Images are (B, C, H, W) in [-1, 1]."""

import torch


def brightness(x):
    """The mean pixel. SMC passes its estimates unclamped."""
    return x.clamp(-1, 1).flatten(1).mean(1)


def stripes(x):
    """The correlation with horizontal stripes four pixels apart. Its values are in the thousands."""
    wave = torch.cos(torch.pi / 2 * torch.arange(x.shape[2], device=x.device))[:, None]
    return 1000 * (x.clamp(-1, 1) * wave).flatten(1).sum(1)


def white(x):
    """The number of nearly white pixels, in millionths. It has no gradient."""
    return 1e-6 * (x > 0.8).flatten(1).sum(1)
