"""A diffusion transformer (Peebles and Xie, 2023), with query-key normalisation and a gated MLP."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scoresteer.diffusion.conditions import Condition
from scoresteer.networks.embedding import Embedding
from scoresteer.networks.layers import Context, CrossAttention, Fused, SelfAttention, modulate, zeroed
from scoresteer.settings import model as settings


class LocalMixer(nn.Module):
    """A residual branch that mixes neighbouring tokens by a depthwise convolution (Liu et al., 2022)."""

    def __init__(self, width: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid, self.modulation = grid, zeroed(Fused(width, width, 2))
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
        self.up, self.down = nn.Linear(width, 3 * width, bias=False), nn.Linear(3 * width, width, bias=False)
        zeroed(self.down)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        h = modulate(x, *self.modulation(embedding).chunk(2, -1))
        image = h.unflatten(1, self.grid).permute(0, 3, 1, 2)  # channels-last, so nothing is copied
        h = h + self.depthwise(image).permute(0, 2, 3, 1).flatten(1, 2)
        return self.down(F.relu(self.up(h)))


class TransformerBlock(nn.Module):
    """Attention and a SwiGLU MLP, between adaptive layer norms and gates."""

    def __init__(self, size: settings.Transformer, text: bool, grid: tuple[int, int]) -> None:
        super().__init__()
        width, hidden = size.width, 8 * math.ceil(size.expansion * size.width / 8)
        self.modulation = zeroed(Fused(width, width, 6))
        self.modulation.bias.data.view(6, width)[2::3] = 1  # open gates learn sooner than adaLN-Zero's
        self.local = LocalMixer(width, grid) if size.local else None
        self.attention = SelfAttention(width, size.heads)
        self.cross = CrossAttention(width, width, size.heads) if text else None
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.dropout, self.down = nn.Dropout(size.dropout), nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, embedding: Tensor, context: Context | None) -> Tensor:
        shift_a, gain_a, gate_a, shift_m, gain_m, gate_m = self.modulation(embedding).chunk(6, -1)
        if self.local is not None:
            x = x + self.local(x, embedding)
        x = torch.addcmul(x, gate_a, self.attention(modulate(x, shift_a, gain_a)))
        if self.cross is not None:
            x = x + self.cross(x, context)
        h = modulate(x, shift_m, gain_m)
        return torch.addcmul(x, gate_m, self.down(self.dropout(F.silu(self.gate(h)) * self.up(h))))


class Transformer(nn.Module):
    """(x, u, condition) -> a tensor shaped like x, which is (B, *shape) for any shape (C, H, W).

    `conditions` are the sizes that `Embedding` takes.
    """

    def __init__(
        self, shape: tuple[int, ...], size: settings.Transformer | None = None, **conditions: int
    ) -> None:
        super().__init__()
        self.size = size = size or settings.Transformer()
        channels, self.patch, self.skip = shape[0], size.patch, size.skip
        self.grid = rows, columns = math.ceil(shape[1] / size.patch), math.ceil(shape[2] / size.patch)
        self.embedding = Embedding(size.width, **conditions)
        self.stem = nn.Linear(channels * size.patch**2, size.width)
        self.position = nn.Parameter(_sinusoids(rows, columns, size.width))
        self.blocks = nn.ModuleList(
            TransformerBlock(size, bool(conditions.get("text")), self.grid) for _ in range(size.depth)
        )
        self.modulation = zeroed(Fused(size.width, size.width, 2))
        self.head = zeroed(nn.Linear(size.width, (1 + size.skip) * channels * size.patch**2))

    def forward(self, x: Tensor, u: Tensor, condition: Condition = None) -> Tensor:
        embedding, context = self.embedding.with_tokens(u, condition)
        embedding = F.silu(embedding)[:, None]
        height, width = x.shape[2:]
        patches = F.pixel_unshuffle(F.pad(x, (0, -width % self.patch, 0, -height % self.patch)), self.patch)
        h = self.stem(patches.flatten(2).mT) + self.position
        for block in self.blocks:
            h = block(h, embedding, context)
        patches = self.head(modulate(h, *self.modulation(embedding).chunk(2, -1)))
        output = F.pixel_shuffle(patches.mT.unflatten(2, self.grid), self.patch)[..., :height, :width]
        if not self.skip:
            return output
        offset, gain = output.chunk(2, 1)
        return torch.addcmul(offset, gain, x)


def _sinusoids(rows: int, columns: int, width: int) -> Tensor:
    """(rows * columns, width) starting positions, with waves from two tokens long to twice the image."""
    longest = max(rows, columns, 2)
    frequencies = math.pi * torch.logspace(0, -1, math.ceil(width / 4), base=longest)
    angles = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))[..., None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1).flatten(1)[:, :width].contiguous()
