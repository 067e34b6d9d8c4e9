"""Layers that both backbones use."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Context = tuple[Tensor, Tensor]  # tokens (B, L, D), and the mask (B, L) of those that are there
Layer = TypeVar("Layer", bound=nn.Module)


class Fused(nn.Linear):
    """`parts` linear maps of one input, computed as one product. Muon orthogonalises each by itself."""

    def __init__(self, features: int, width: int, parts: int, bias: bool = True) -> None:
        super().__init__(features, parts * width, bias)
        self.parts = parts


def zeroed(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def modulate(x: Tensor, shift: Tensor, gain: Tensor) -> Tensor:
    """Adaptive layer norm: shift + (1 + gain) LN(x)."""
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + gain)


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """Fused attention over (B, N, D) tokens, with normalised queries and keys (Dehghani et al., 2023)."""
    q, k, v = (part.unflatten(-1, (heads, -1)) for part in (q, k, v))
    q, k = (F.layer_norm(part, part.shape[-1:]).to(v.dtype) for part in (q, k))
    mask = None if mask is None else mask[:, None, None]
    mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
    return mixed.transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.qkv, self.out = Fused(width, width, 3, bias=False), nn.Linear(width, width, bias=False)
        self.heads = heads

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.out(attend(q, k, v, self.heads))


class CrossAttention(nn.Module):
    """A residual branch that reads the context. It starts at zero."""

    def __init__(self, width: int, context: int, heads: int) -> None:
        super().__init__()
        self.query, self.kv = nn.Linear(width, width, bias=False), Fused(context, width, 2, bias=False)
        self.out, self.heads = zeroed(nn.Linear(width, width, bias=False)), heads

    def forward(self, x: Tensor, context: Context) -> Tensor:
        k, v = self.kv(context[0]).chunk(2, -1)
        return self.out(attend(self.query(F.layer_norm(x, x.shape[-1:])), k, v, self.heads, context[1]))
