"""Residual adapters (Houlsby et al., 2019), conditioned on the time and on a label or vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from scoresteer.adapters.adapter import Adapter, Call, Gain, add_to_tokens, on_device, require_network, scaled
from scoresteer.adapters.anatomy import anatomy_of, targeted
from scoresteer.adapters.offsets import Offsets
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.networks.embedding import Embedding
from scoresteer.networks.layers import zeroed
from scoresteer.settings import adaptation

DEFAULT = adaptation.Residual()


class Bottleneck(nn.Module):
    """g = |h| (offset + U silu(D h / |h| + S e)), for tokens h (B, N, C) whose RMS is |h|. U starts at zero.

    The size of h can differ a hundredfold between blocks. In its units, one learning rate suits them all.
    An offset (B, 2 C) also holds a gain for each channel of h / |h|, as in FiLM (Perez et al., 2018).
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.down = nn.Linear(channels, width, bias=False)
        self.shift = nn.Linear(width, width)
        self.up = zeroed(nn.Linear(width, channels, bias=False))
        self.damping = width**-0.5

    def forward(self, h: Tensor, embedding: Tensor, offset: Tensor, gain: Gain) -> Tensor:
        size = (h.float().square().mean((1, 2), keepdim=True) + 1e-12).sqrt()
        hidden = F.silu(self.down(h) / size + self.shift(embedding)[:, None])
        shift, *channel_gains = offset[:, None].split(h.shape[2], 2)
        change = scaled(size, gain) * (self.up(self.damping * hidden) + shift)
        if channel_gains:
            change = change + scaled(channel_gains[0], gain) * h
        return change


@dataclass
class ResidualCall(Call):
    embedding: Tensor  # (B, width), of the time and the condition
    offsets: Sequence[Tensor]  # (B, C) or (B, 2 C) for each site


class Residual(Adapter):
    """h <- h + strength g(h, y, t) after each block, with g zero at first.

    The keywords are the keys of the config's `adapter` section, with its limits. `settings` holds them.

    Args:
        base: The denoiser to adapt.
        classes: Names of the classes that y holds a label of.
        vector: Length of the vector that y holds, or 0.
        width: Channels of each bottleneck.
        targets: Blocks to adapt, by the ends of their names, with wildcards.
        bare_levels: How many of a U-Net's finest levels get no adapter if there are no `targets`.
        gains: Whether the condition also scales each channel.
        condition_rate: How many times faster than the matrices the conditions' offsets learn.
        fade: The noise level above which the strength falls as 1 / level, or None for no fading.
    """

    settings: adaptation.Residual
    call: ResidualCall | None

    def __init__(
        self,
        base: Denoiser,
        classes: Sequence[str] = (),
        vector: int = 0,
        *,
        width: int = DEFAULT.width,
        targets: Sequence[str] | None = DEFAULT.targets,
        bare_levels: int = DEFAULT.bare_levels,
        gains: bool = DEFAULT.gains,
        condition_rate: float = DEFAULT.condition_rate,
        fade: adaptation.Fade = DEFAULT.fade,
    ) -> None:
        settings = adaptation.Residual.given(
            {
                "width": width,
                "targets": targets,
                "bare_levels": bare_levels,
                "gains": gains,
                "condition_rate": condition_rate,
                "fade": fade,
            }
        )
        super().__init__(base, settings, classes, vector)
        anatomy = anatomy_of(require_network(base))
        blocks = anatomy.blocks()
        if settings.targets:
            self.sites = targeted(blocks, settings.targets, "adapter.targets")
        else:
            self.sites = anatomy.outside_finest_levels(blocks, settings.bare_levels)
        channels = [blocks[name] for name in self.sites]
        offset_widths = [2 * count for count in channels] if settings.gains else channels
        self.embedding = Embedding(settings.width, len(classes), vector)
        self.offsets = Offsets(offset_widths, len(classes), vector, settings.condition_rate)
        self.layers = nn.ModuleList(Bottleneck(count, settings.width) for count in channels)

    def attach(self, network: nn.Module) -> None:
        for k, site in enumerate(self.sites):
            network.get_submodule(site).register_forward_hook(partial(self._after_block, k))

    def inner_modules(self) -> list[nn.Module]:
        return [self.layers]

    def prepare(self, u: Tensor, given: dict[str, Tensor], gain: Gain) -> ResidualCall:
        return ResidualCall(on_device(gain, u), self.embedding(u, given), self.offsets(u, given))

    def _after_block(self, k: int, module: nn.Module, args: tuple[Tensor, ...], h: Tensor) -> Tensor | None:
        call = self.call
        if call is None:
            return None
        return add_to_tokens(
            h, lambda tokens: self.layers[k](tokens, call.embedding, call.offsets[k], call.gain)
        )
