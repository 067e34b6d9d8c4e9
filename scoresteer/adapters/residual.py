"""Residual adapters (Houlsby et al., 2019), conditioned on the time and on a label or vector."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from scoresteer.adapters.adapter import Adapter, Call, Gain, add_to_tokens, scaled
from scoresteer.adapters.anatomy import blocks, coarse, targeted
from scoresteer.adapters.offsets import Offsets
from scoresteer.networks.embedding import Embedding
from scoresteer.networks.layers import zeroed
from scoresteer.settings import adaptation


class Bottleneck(nn.Module):
    """g = |h| (offset + U silu(D h / |h| + S e)), for tokens h (B, N, C) whose RMS is |h|. U starts at zero.

    The size of h can differ a hundredfold between blocks. In its units, one learning rate suits them all.
    An offset (B, 2 C) also holds a gain for each channel of h / |h|, as in FiLM (Perez et al., 2018).
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.down, self.shift = nn.Linear(channels, width, bias=False), nn.Linear(width, width)
        self.up, self.damping = zeroed(nn.Linear(width, channels, bias=False)), width**-0.5

    def forward(self, h: Tensor, embedding: Tensor, offset: Tensor, gain: Gain) -> Tensor:
        size = (h.float().square().mean((1, 2), keepdim=True) + 1e-12).sqrt()
        hidden = F.silu(self.down(h) / size + self.shift(embedding)[:, None])
        shift, *gains = offset[:, None].split(h.shape[2], 2)
        change = scaled(size, gain) * (self.up(self.damping * hidden) + shift)
        return change + scaled(gains[0], gain) * h if gains else change


class Residual(Adapter):
    """h <- h + strength g(h, y, t) after each block, with g zero at first.

    y is a label among `classes`, a `vector` of that length, or both.
    `settings` are the keys of the config's `adapter` section.
    """

    def __init__(self, base: Any, classes: Sequence[str] = (), vector: int = 0, **settings: Any) -> None:
        given = adaptation.Residual(**settings)
        super().__init__(base, given, classes, vector)
        known = blocks(base.network)
        self.sites = (
            targeted(known, given.targets, "adapter.targets")
            if given.targets
            else coarse(base.network, known, given.bare_levels)
        )
        widths = [known[name] for name in self.sites]
        self.embedding = Embedding(given.width, len(classes), vector)
        self.offsets = Offsets(
            [width * (1 + given.gains) for width in widths], len(classes), vector, given.condition_rate
        )
        self.layers = nn.ModuleList(Bottleneck(width, given.width) for width in widths)

    def attach(self, network: nn.Module) -> None:
        for k, site in enumerate(self.sites):
            network.get_submodule(site).register_forward_hook(partial(self._after, k))

    def prepare(self, u: Tensor, given: dict[str, Tensor], gain: Gain) -> Call:
        return Call(embedding=self.embedding(u, given), offsets=self.offsets(u, given), gain=gain)

    def _after(self, k: int, module: nn.Module, args: tuple, h: Tensor) -> Tensor | None:
        if not (call := self.call):
            return None
        return add_to_tokens(h, self.layers[k], call["embedding"], call["offsets"][k], call["gain"])
