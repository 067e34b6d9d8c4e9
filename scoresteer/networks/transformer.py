"""A diffusion transformer (Peebles and Xie, 2023), with query-key normalisation and a gated MLP."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Heads
from scoresteer.networks.anatomy import Anatomy
from scoresteer.networks.embedding import Embedding
from scoresteer.networks.encoder_copies import EncoderCopy, TransformerCopy
from scoresteer.networks.layers import (
    Context,
    CrossAttention,
    Fused,
    SelfAttention,
    image_shape,
    modulate,
    with_gated_skip,
    zeroed,
)
from scoresteer.settings import model as settings

DEFAULT = settings.Transformer()


class LocalMixer(nn.Module):
    """A residual branch that mixes neighbouring tokens by a depthwise convolution (Liu et al., 2022)."""

    def __init__(self, width: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid = grid
        self.modulation = zeroed(Fused(width, width, 2))
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
        self.up = nn.Linear(width, 3 * width, bias=False)
        self.down = zeroed(nn.Linear(3 * width, width, bias=False))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        shift, gain = self.modulation(embedding).chunk(2, -1)
        h = modulate(x, shift, gain)
        image = h.unflatten(1, self.grid).permute(0, 3, 1, 2)  # channels-last, so nothing is copied
        h = h + self.depthwise(image).permute(0, 2, 3, 1).flatten(1, 2)
        return self.down(F.relu(self.up(h)))


class TransformerBlock(nn.Module):
    """Attention and a SwiGLU MLP, between adaptive layer norms and gates."""

    def __init__(self, size: settings.Transformer, text: bool, grid: tuple[int, int]) -> None:
        super().__init__()
        width = size.width
        hidden = 8 * math.ceil(size.expansion * width / 8)
        self.modulation = zeroed(Fused(width, width, 6))
        self.modulation.bias.data.view(6, width)[2::3] = 1  # open gates learn sooner than adaLN-Zero's
        self.local = LocalMixer(width, grid) if size.local else None
        self.attention = SelfAttention(width, size.heads)
        self.cross = CrossAttention(width, width, size.heads) if text else None
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.dropout = nn.Dropout(size.dropout)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, embedding: Tensor, context: Context | None) -> Tensor:
        shift, gain, gate, mlp_shift, mlp_gain, mlp_gate = self.modulation(embedding).chunk(6, -1)
        if self.local is not None:
            x = x + self.local(x, embedding)
        x = torch.addcmul(x, gate, self.attention(modulate(x, shift, gain)))
        if self.cross is not None:
            x = x + self.cross(x, context)
        h = modulate(x, mlp_shift, mlp_gain)
        h = F.silu(self.gate(h)) * self.up(h)
        return torch.addcmul(x, mlp_gate, self.down(self.dropout(h)))


class Transformer(nn.Module):
    """Maps x (B, *shape), noise fractions u (B,) and a condition to a tensor shaped like x, or to `Heads`.

    The sizes are the keys of the config's `model.transformer`, with its limits. `size` holds them.

    Args:
        shape: (C, H, W) of one sample. Patches need not tile it.
        width: Channels of each token.
        depth: Number of blocks.
        heads: Attention heads, which must divide `width`.
        patch: Side of the square of pixels that makes one token.
        expansion: Hidden width of the gated MLP, as a multiple of `width`.
        dropout: Dropout inside the MLP.
        local: Start each block with a convolution over neighbouring tokens.
        skip: Add the input to the output, times a predicted gain.
        weak_head: Add a second head after this many blocks, for internal guidance.
        label: Number of classes, or 0 for no labels.
        vector: Length of the vector condition, or 0 for none.
        text: Width of the text's token embeddings, or 0 for no text.
    """

    def __init__(
        self,
        shape: Sequence[int],
        *,
        width: int = DEFAULT.width,
        depth: int = DEFAULT.depth,
        heads: int = DEFAULT.heads,
        patch: int = DEFAULT.patch,
        expansion: float = DEFAULT.expansion,
        dropout: float = DEFAULT.dropout,
        local: bool = DEFAULT.local,
        skip: bool = DEFAULT.skip,
        weak_head: int | None = DEFAULT.weak_head,
        label: int = 0,
        vector: int = 0,
        text: int = 0,
    ) -> None:
        super().__init__()
        size = settings.Transformer(
            width=width,
            depth=depth,
            heads=heads,
            patch=patch,
            expansion=expansion,
            dropout=dropout,
            local=local,
            skip=skip,
            weak_head=weak_head,
        )
        channels, rows, columns = image_shape(shape)
        patch_values = channels * size.patch**2
        self.size = size
        self.grid = (math.ceil(rows / size.patch), math.ceil(columns / size.patch))
        self.embedding = Embedding(size.width, label, vector, text)
        self.stem = nn.Linear(patch_values, size.width)
        self.position = nn.Parameter(_sinusoids(*self.grid, size.width))
        self.blocks = nn.ModuleList(TransformerBlock(size, text > 0, self.grid) for _ in range(size.depth))
        outputs = 2 * patch_values if size.skip else patch_values
        self.modulation, self.head = _output_layers(size.width, outputs)
        self.has_weak_head = size.weak_head is not None
        if self.has_weak_head:
            self.weak_modulation, self.weak_head = _output_layers(size.width, outputs)
        self.patch = size.patch
        self.skip = size.skip

    def forward(self, x: Tensor, u: Tensor, condition: Condition = None) -> Tensor | Heads:
        embedding, context = self.embedding.with_tokens(u, condition)
        embedding = F.silu(embedding)[:, None]
        height, width = x.shape[2:]
        padded = F.pad(x, (0, -width % self.patch, 0, -height % self.patch))
        tokens = self.stem(F.pixel_unshuffle(padded, self.patch).flatten(2).mT)
        h = tokens + self.position
        if has_bfloat16_stream(tokens):
            h = h.bfloat16()
        weak = None
        for count, block in enumerate(self.blocks, 1):
            h = block(h, embedding, context)
            if count == self.size.weak_head:
                weak = self._prediction(self.weak_head, self.weak_modulation(embedding), h, x)
        full = self._prediction(self.head, self.modulation(embedding), h, x)
        return full if weak is None else Heads(full, weak)

    def _prediction(self, head: nn.Linear, modulation: Tensor, h: Tensor, x: Tensor) -> Tensor:
        """Return what a head makes of the tokens h (B, N, width), shaped like x."""
        height, width = x.shape[2:]
        patches = head(modulate(h, *modulation.chunk(2, -1)))
        output = F.pixel_shuffle(patches.mT.unflatten(2, self.grid), self.patch)[..., :height, :width]
        return with_gated_skip(output, x) if self.skip else output


def _output_layers(width: int, outputs: int) -> tuple[Fused, nn.Linear]:
    """Return a head's modulation, and the head."""
    return zeroed(Fused(width, width, 2)), zeroed(nn.Linear(width, outputs))


def has_bfloat16_stream(tokens: Tensor) -> bool:
    """Return whether the residual stream is to be in bfloat16, given the stem's output.

    That halves the bytes that a GPU moves between the products. In float16 the sum could overflow.
    """
    return tokens.dtype == torch.bfloat16 and not tokens.is_cpu


def _sinusoids(rows: int, columns: int, width: int) -> Tensor:
    """Return (rows * columns, width) starting positions, with waves from two tokens to twice the image."""
    longest = max(rows, columns, 2)
    frequencies = math.pi * torch.logspace(0, -1, math.ceil(width / 4), base=longest)
    angles = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))[..., None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1).flatten(1)[:, :width].contiguous()


class TransformerAnatomy(Anatomy):
    network: Transformer
    lora_targets = ("attention.*", "cross.*", "modulation", "gate", "up", "down")
    modulations = ("modulation",)

    @classmethod
    def describes(cls, network: nn.Module) -> bool:
        return isinstance(network, Transformer)

    def block_width(self, module: nn.Module) -> int | None:
        return module.down.out_features if isinstance(module, TransformerBlock) else None

    def copy_encoder(self, factor: int) -> EncoderCopy:
        return TransformerCopy(self.network, self.blocks(), self.network.patch, factor)
