"""torch-fidelity's Inception network, rearranged to give the same features sooner.

Batch norms are folded into the convolutions. A block's 1x1 convolutions become one, and its average pool
moves behind its convolution, where there are fewer channels: both are linear, so they commute.
"""

import re
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scoresteer.networks import winograd

SIDE = 299


class Convolution(nn.Module):
    """These convolutions of one input side by side, with their batch norms, and by default their ReLU."""

    def __init__(self, *layers: Any, relu: bool = True) -> None:
        super().__init__()
        folded = [nn.utils.fuse_conv_bn_eval(layer.conv, layer.bn) for layer in layers]
        weight = torch.cat([layer.weight for layer in folded]).contiguous(memory_format=torch.channels_last)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = nn.Parameter(torch.cat([layer.bias for layer in folded]), requires_grad=False)
        self.padding, self.stride, self.relu = folded[0].padding, folded[0].stride, relu
        self.tiled = (
            relu
            and weight.shape[1] in winograd.CHANNELS
            and (*weight.shape[2:], *self.stride) == (3, 3, 1, 1)
        )
        self.packed: Tensor | None = None  # the weight in oneDNN's own layout

    def forward(self, x: Tensor) -> Tensor:
        if self.tiled and winograd.suits(x):
            return self._by_tiles(x)
        if not (x.is_cpu and torch.backends.mkldnn.is_available()):
            x = F.conv2d(x, self.weight, self.bias, self.stride, self.padding)
            return x.relu_() if self.relu else x
        geometry, kernels = (self.padding, self.stride, (1, 1), 1), torch.ops.mkldnn
        if self.packed is None:
            self.packed = kernels._reorder_convolution_weight(self.weight, *geometry, x.shape)
        then = "relu" if self.relu else "none"
        return kernels._convolution_pointwise(x, self.packed, self.bias, *geometry, then, [], "")

    @cached_property
    def _convolve(self) -> winograd.Convolution:
        return winograd.Convolution(self.weight)

    def _by_tiles(self, x: Tensor) -> Tensor:
        """Winograd's algorithm always pads, so a convolution without padding drops the border."""
        edge = 1 - int(self.padding[0])
        height, width = x.shape[2] - 2 * edge, x.shape[3] - 2 * edge
        output, size = x.new_empty(len(x), height, width, len(self.bias)).movedim(3, 1), winograd.chunk(x)
        for part, out in zip(x.split(size), output.split(size), strict=True):
            inner = self._convolve(part)[..., edge : edge + height, edge : edge + width]
            torch.add(inner, self.bias[:, None, None], out=out).relu_()
        return output


class Fork(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class Mixed(nn.Module):
    """Any block. Its layers are named BRANCH_DEPTH, with `a` and `b` where a branch ends in a fork."""

    def __init__(self, block: nn.Module, pools_by_max: bool) -> None:
        super().__init__()
        branches: dict[str, dict[str, list[nn.Module]]] = {}
        for name, layer in block.named_children():
            branch, depth = re.findall(r"^(.+?)(?:_(\d)[ab]?)?$", name)[0]
            branches.setdefault(branch, {}).setdefault(depth, []).append(layer)
        pool = branches.pop("branch_pool", {}).get("")
        chains: list[list[Any]] = [list(branch.values()) for branch in branches.values()]
        heads = [chain.pop(0)[0] if chain[0][0].conv.kernel_size == (1, 1) else None for chain in chains]
        self.widths = [head.conv.out_channels if head else 0 for head in heads]
        self.heads = Convolution(*filter(None, heads))
        self.tails = nn.ModuleList(nn.Sequential(*map(_stage, chain)) for chain in chains)
        self.pool: nn.Module
        if pool is None:
            self.pool = nn.MaxPool2d(3, 2)
        elif pools_by_max:
            self.pool = nn.Sequential(nn.MaxPool2d(3, 1, 1), Convolution(*pool))
        else:
            average = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
            self.pool = nn.Sequential(Convolution(*pool, relu=False), average, nn.ReLU(inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        heads = zip(self.tails, self.heads(x).split(self.widths, 1), strict=True)
        return torch.cat([*(tail(head if head.shape[1] else x) for tail, head in heads), self.pool(x)], 1)


def _stage(layers: list[nn.Module]) -> nn.Module:
    return Convolution(*layers) if len(layers) == 1 else Fork(map(Convolution, layers))


def _interpolation(length: int, device: torch.device) -> Tensor:
    """(SIDE, length): TensorFlow 1's bilinear resize, with first pixels aligned and no antialiasing."""
    places = (torch.arange(SIDE, device=device) * (length / SIDE)).clamp(max=length - 1)
    return (1 - (places[:, None] - torch.arange(length, device=device)).abs()).clamp(min=0)


class Fused(nn.Module):
    """uint8 images (B, 1 or 3, H, W) -> the pooled features (B, 2048) and the unbiased logits (B, 1008)."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.body, self.classes = nn.Sequential(), network.fc.weight
        for name, layer in network.named_children():
            if name.startswith("Mixed"):
                self.body.append(Mixed(layer, pools_by_max=name == "Mixed_7c"))
            elif name != "fc":
                self.body.append(Convolution(layer) if name.startswith("Conv") else layer)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        down, across = (_interpolation(length, images.device) for length in images.shape[2:])
        x = (down @ (images / 128 - 1) @ across.T).expand(-1, 3, -1, -1)
        features = self.body(x.contiguous(memory_format=torch.channels_last)).flatten(1)
        return features, features @ self.classes.T
