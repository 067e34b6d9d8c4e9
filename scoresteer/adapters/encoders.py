"""ControlNet's trainable copy of each backbone's encoder.

A copy is called with the control and the arguments of the base's module `entry`. It returns one residual for
each of the base's modules `exits`, to be added to that module's input.
"""

import copy
import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scoresteer.adapters.anatomy import blocks
from scoresteer.errors import UserError, require
from scoresteer.networks.layers import zeroed

HINT_WIDTHS = (16, 32, 96, 256, 256, 256)


def _trainable(module: Any) -> Any:
    # FSDP shards only contiguous weights, and a pretrained base's are channels-last.
    return copy.deepcopy(module).to(memory_format=torch.contiguous_format).requires_grad_(True)


class Hint(nn.Sequential):
    """The control, reduced by the autoencoder's `factor`, as `width` channels a patch. Zero at first."""

    def __init__(self, factor: int, width: int, patch: int = 1) -> None:
        widths = HINT_WIDTHS[: int(math.log2(factor)) + 1]
        super().__init__(nn.Conv2d(3, widths[0], 3, padding=1), nn.SiLU())
        for inputs, outputs in pairwise(widths):
            self.extend(nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.SiLU()))
        self.append(nn.ZeroPad2d((0, patch - 1, 0, patch - 1)))  # images that patches do not tile
        self.append(zeroed(nn.Conv2d(widths[-1], width, patch, patch)))


class TransformerCopy(nn.Module):
    """The first half of the blocks. Each one's output joins the next block's input (Chen et al., 2024)."""

    def __init__(self, network: Any, factor: int) -> None:
        super().__init__()
        widths = blocks(network)
        names, [width] = list(widths), set(widths.values())
        if len(names) < 2:
            raise UserError("ControlNet needs a transformer of at least two blocks.")
        self.entry, self.exits = names[0], names[1 : len(names) // 2 + 1]
        self.hint = Hint(factor, width, getattr(network, "patch", None) or network.patch_size)
        self.blocks = nn.ModuleList(_trainable(network.get_submodule(n)) for n in names[: len(self.exits)])
        self.zeros = nn.ModuleList(zeroed(nn.Linear(width, width)) for _ in self.exits)

    def forward(self, control: Tensor, h: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
        h, residuals = h + self.hint(control).flatten(2).mT, []
        for block, zero in zip(self.blocks, self.zeros, strict=True):
            residuals.append(zero(h := block(h, *args, **kwargs)))
        return residuals


def _decoder(network: nn.Module) -> dict[str, int]:
    return {n: width for n, width in blocks(network).items() if n.startswith("up")}


def _joined(skips: list[Tensor], middle: Tensor) -> list[Tensor]:
    """Decoder blocks read [h, skip], the last skip first. The first one's h is the middle's output."""
    return [torch.cat([middle, skips[-1]], 1), *reversed(skips[:-1])]


class _UNetCopy(nn.Module):
    """The way down and the middle. Each skip and the middle's output pass a zero convolution."""

    def __init__(self, network: nn.Module, factor: int, norm: str) -> None:
        super().__init__()
        decoder: Any = _decoder(network)
        self.exits, widths = list(decoder), list(decoder.values())
        inputs: list[Any] = [network.get_submodule(f"{name}.{norm}").num_channels for name in decoder]
        skips = [both - h for both, h in zip(inputs, [widths[0], *widths[:-1]], strict=True)][::-1]
        self.hint = Hint(factor, skips[0])
        self.zeros = nn.ModuleList(zeroed(nn.Conv2d(width, width, 1)) for width in (*skips, widths[0]))

    def join(self, *states: Tensor) -> list[Tensor]:
        *skips, middle = (zero(h) for zero, h in zip(self.zeros, states, strict=True))
        return _joined(skips, middle)


class UNetCopy(_UNetCopy):
    def __init__(self, network: Any, factor: int) -> None:
        super().__init__(network, factor, "norm_in")
        self.entry, self.down, self.middle = "down.0.0", _trainable(network.down), _trainable(network.middle)

    def forward(self, control: Tensor, h: Tensor, *args: Any) -> list[Tensor]:
        h, skips = h + self.hint(control), []
        for level, stage in enumerate(self.down):
            skips.append(h := F.avg_pool2d(h, 2, ceil_mode=True) if level else h)
            for block in stage:
                skips.append(h := block(h, *args))
        for block in self.middle:
            h = block(h, *args)
        return self.join(*skips, h)


class UNet2DCopy(_UNetCopy):
    """`ControlNetModel.from_unet` cannot copy a `UNet2DModel`."""

    def __init__(self, network: Any, factor: int) -> None:
        if network.mid_block is None or any(hasattr(block, "skip_conv") for block in network.down_blocks):
            raise UserError("ControlNet needs a UNet2DModel with a middle block and no Skip blocks.")
        super().__init__(network, factor, "norm1")
        self.entry = "down_blocks.0"
        self.down, self.middle = _trainable(network.down_blocks), _trainable(network.mid_block)

    def forward(self, control: Tensor, hidden_states: Tensor, temb: Tensor) -> list[Tensor]:
        skips = [h := hidden_states + self.hint(control)]
        for block in self.down:
            h, states = block(h, temb)
            skips += states
        return self.join(*skips, self.middle(h, temb))


class StableDiffusionCopy(nn.Module):
    """diffusers' own `ControlNetModel`, which takes controls in [0, 1]."""

    def __init__(self, network: Any, factor: int) -> None:
        super().__init__()
        self.entry, self.exits = "", list(_decoder(network))
        self.stock = require("diffusers", "pretrained").ControlNetModel.from_unet(
            network, conditioning_embedding_out_channels=HINT_WIDTHS[: int(math.log2(factor)) + 1]
        )

    def forward(self, control: Tensor, *args: Any) -> list[Tensor]:
        return _joined(*self.stock(*args, (control + 1) / 2, return_dict=False))


COPIES: dict[str, Any] = {
    "Transformer": TransformerCopy,
    "DiTTransformer2DModel": TransformerCopy,
    "UNet": UNetCopy,
    "UNet2DModel": UNet2DCopy,
    "UNet2DConditionModel": StableDiffusionCopy,
}
