"""A U-Net with adaptive group norm and attention at its coarse levels (Dhariwal and Nichol, 2021)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scoresteer.diffusion.conditions import Condition
from scoresteer.networks.embedding import Embedding
from scoresteer.networks.layers import Context, CrossAttention, Fused, SelfAttention, zeroed
from scoresteer.settings import model as settings


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(32, channels // 4), channels)


def _enlarge(h: Tensor, size: torch.Size) -> Tensor:
    with torch.autocast("cuda", enabled=False):  # it would turn the largest activations into float32
        return F.interpolate(h, size)


class ResidualBlock(nn.Module):
    """Two convolutions modulated by the embedding, then optional self- and cross-attention."""

    def __init__(
        self, inputs: int, width: int, embedding: int, dropout: float, attention: bool, text: bool
    ) -> None:
        super().__init__()
        self.norm_in, self.conv_in = _norm(inputs), nn.Conv2d(inputs, width, 3, padding=1)
        self.modulation, self.dropout = Fused(embedding, width, 2), nn.Dropout(dropout)
        self.norm_out, self.conv_out = _norm(width), zeroed(nn.Conv2d(width, width, 3, padding=1))
        self.skip = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)
        heads = width // 64 if width % 64 == 0 else 1
        self.attention = SelfAttention(width, heads) if attention else None
        self.cross = CrossAttention(width, embedding, heads) if attention and text else None
        if self.attention is not None:
            zeroed(self.attention.out)

    def forward(self, x: Tensor, embedding: Tensor, context: Context | None) -> Tensor:
        shift, gain = self.modulation(embedding)[..., None, None].chunk(2, 1)
        h = torch.addcmul(shift, self.norm_out(self.conv_in(F.silu(self.norm_in(x)))), 1 + gain)
        x = self.skip(x) + self.conv_out(self.dropout(F.silu(h)))
        if self.attention is None:
            return x
        tokens = x.flatten(2).mT
        change = self.attention(F.layer_norm(tokens, tokens.shape[-1:]))
        if self.cross is not None:
            change = change + self.cross(tokens + change, context)
        return x + change.mT.reshape(x.shape)


class UNet(nn.Module):
    """(x, u, condition) -> a tensor shaped like x, which is (B, *shape) for any shape (C, H, W).

    `conditions` are the sizes that `Embedding` takes.
    """

    def __init__(self, shape: tuple[int, ...], size: settings.UNet | None = None, **conditions: int) -> None:
        super().__init__()
        self.size = size = size or settings.UNet()
        channels, embedding, text = size.widths[0], 4 * size.widths[0], bool(conditions.get("text"))
        self.embedding = Embedding(embedding, **conditions)
        self.stem = nn.Conv2d(shape[0], channels, 3, padding=1)

        def block(width: int, attention: bool, skip: int = 0) -> ResidualBlock:
            nonlocal channels
            inputs, channels = channels + skip, width
            return ResidualBlock(inputs, width, embedding, size.dropout, attention, text)

        self.down, self.up, skips = nn.ModuleList(), nn.ModuleList(), []
        for level, width in enumerate(size.widths):
            skips += [channels] + [width] * size.blocks
            self.down.append(nn.ModuleList(block(width, level in size.attention) for _ in range(size.blocks)))
        self.middle = nn.ModuleList([block(channels, True), block(channels, False)])
        for level, width in reversed(list(enumerate(size.widths))):
            attention = level in size.attention
            self.up.append(
                nn.ModuleList(block(width, attention, skips.pop()) for _ in range(size.blocks + 1))
            )
        self.norm, self.head = _norm(channels), zeroed(nn.Conv2d(channels, shape[0], 3, padding=1))

    def forward(self, x: Tensor, u: Tensor, condition: Condition = None) -> Tensor:
        embedding, context = self.embedding.with_tokens(u, condition)
        embedding, skips = F.silu(embedding), []
        h = self.stem(x).contiguous(memory_format=torch.channels_last)
        for level, blocks in enumerate(self.down):
            h = F.avg_pool2d(h, 2, ceil_mode=True) if level else h
            skips.append(h)
            for block in blocks:  # type: ignore[attr-defined]
                h = block(h, embedding, context)
                skips.append(h)
        for block in self.middle:
            h = block(h, embedding, context)
        for level, blocks in enumerate(self.up):
            h = _enlarge(h, skips[-1].shape[2:]) if level else h
            for block in blocks:  # type: ignore[attr-defined]
                h = block(torch.cat([h, skips.pop()], 1), embedding, context)
        return self.head(F.silu(self.norm(h)))
