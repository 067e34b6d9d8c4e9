"""Frozen 3x3 convolutions with a quarter of the multiplications, on CPUs (Lavin and Gray, 2016).

Each 4x4 tile of the output is A^T [(G w G^T) * (B^T d B)] A, for the 6x6 tile d of the input. Over a batch
that is a sparse map, 36 matrix products and another sparse map. With frozen weights the backward pass is
the same three steps transposed, so it needs no saved activation.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PIXELS = 4096  # at a time, to stay in the cache
FEWEST_TILES = 32  # below this, transforming the kernel costs more than it saves
CHANNELS = range(64, 513)  # narrower layers gain nothing, and wider ones' kernels fall out of the cache


@dataclass(frozen=True, eq=False)
class _Tiling:
    """Along one axis, the (products, side) matrix for each tile, and the step between tiles."""

    matrix: Tensor
    stride: int


class Algorithm(NamedTuple):
    inputs: _Tiling
    outputs: _Tiling
    kernel: Tensor  # (products^2, 9)


def _algorithm(*points: float, zoom: int = 1) -> Algorithm:
    """Toom-Cook at five points and infinity, for an input whose pixels are first repeated `zoom` times."""

    def powers(count: int) -> Tensor:
        finite = torch.tensor(points, dtype=torch.float64)[:, None] ** torch.arange(count)
        return torch.cat([finite, torch.eye(count)[-1:]])

    inputs = powers(6).inverse().T @ F.one_hot((torch.arange(6) + zoom - 1) // zoom).double()
    used = inputs.abs().sum(1) > 1e-9
    kernel = torch.kron(powers(3)[used], powers(3)[used]).float()
    return Algorithm(_Tiling(inputs[used], 4 // zoom), _Tiling(powers(4)[used], 4), kernel)


PLAIN = _algorithm(0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # these round less than the usual 0, +-1, +-2
DOUBLED = _algorithm(0, 1, -1, 2, -2, zoom=2)  # repeated pixels vanish at -1, which leaves 25 products


class _Sparse(NamedTuple):
    """A sparse matrix by rows. `embedding_bag` is torch's fastest product of one with a dense matrix."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    @classmethod
    def of(cls, rows: Tensor, columns: Tensor, values: Tensor, height: int) -> "_Sparse":
        rows, order = rows.sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(height))
        return cls(columns[order].int(), starts.int(), values[order].float())

    def __matmul__(self, dense: Tensor) -> Tensor:
        dense = dense.detach()  # or it would take a slower path, which prepares for a backward pass
        return F.embedding_bag(self.columns, dense, self.starts, mode="sum", per_sample_weights=self.values)


@lru_cache(maxsize=48)
def _maps(shape: tuple[int, ...], tiling: _Tiling) -> tuple[_Sparse, _Sparse]:
    """From (B, H, W) pixels to the values of each tile, and its transpose."""
    count, side, stride = torch.Size(shape).numel(), tiling.matrix.shape[1], tiling.stride
    margin, matrix = (side - stride) // 2, torch.kron(tiling.matrix, tiling.matrix)
    padding = (margin, margin + -shape[2] % stride, margin, margin + -shape[1] % stride)
    pixels = F.pad(torch.arange(count).view(shape), padding, value=-1)
    pixels = pixels.unfold(1, side, stride).unfold(2, side, stride).reshape(-1, side**2)
    point, place = (matrix.abs() > 1e-9).nonzero().T
    tile, entry = (pixels[:, place] >= 0).nonzero().T
    point, place, tiles = point[entry], place[entry], len(pixels)
    pixel, values = pixels[tile, place], matrix[point, place]
    return (
        _Sparse.of(tile * len(matrix) + point, pixel, values, len(matrix) * tiles),
        _Sparse.of(pixel, point * tiles + tile, values, count),
    )


class Convolution:
    """x -> the convolution with `weight`, or its transpose, for a few images (B, C, H, W). No autograd."""

    def __init__(self, weight: Tensor, transposed: bool = False, algorithm: Algorithm = PLAIN) -> None:
        # G w G^T as (36, outputs, inputs). To keep it would take four times the weights' memory.
        kernel = torch.bmm(algorithm.kernel.expand(len(weight), -1, -1), weight.flatten(2).mT).transpose(0, 1)
        self.kernel = kernel if transposed else kernel.mT
        self.source, self.target = algorithm[1::-1] if transposed else algorithm[:2]

    def __call__(self, x: Tensor) -> Tensor:
        shape = len(x), *(side * self.target.stride // self.source.stride for side in x.shape[2:])
        tiles = _maps((len(x), *x.shape[2:]), self.source)[0] @ rows(x)
        products = torch.bmm(tiles.unflatten(0, (-1, len(self.kernel))).transpose(0, 1), self.kernel)
        return (_maps(shape, self.target)[1] @ products.flatten(0, 1)).unflatten(0, shape).movedim(3, 1)


def rows(x: Tensor) -> Tensor:
    """(B, C, H, W) as (B H W, C): a view, if x is laid out channels-last."""
    return x.movedim(1, 3).contiguous().flatten(0, 2)


def chunk(x: Tensor) -> int:
    """How many of these images to work on at a time."""
    return max(1, PIXELS // x.shape[2:].numel())


def suits(x: Tensor) -> bool:
    """Whether x is float32 on a CPU, and large enough to gain."""
    tiles = len(x) * (x.shape[2] // 4) * (x.shape[3] // 4)
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and tiles >= FEWEST_TILES and not torch.compiler.is_compiling()


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: bool, algorithm: Algorithm) -> Tensor:
        ctx.transposed, convolve = (
            (weight, not transposed, algorithm),
            Convolution(weight, transposed, algorithm),
        )
        parts = [convolve(part) for part in x.split(max(1, chunk(x) * convolve.source.stride**2 // 16))]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Convolve.apply(gradient, *ctx.transposed), None, None, None


class WinogradConv2d(nn.Conv2d):
    """An ordinary convolution, except in float32 on a CPU while its weight is frozen."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.weight.requires_grad or not suits(x) else self.by(PLAIN, x)

    def by(self, algorithm: Algorithm, x: Tensor) -> Tensor:
        output = _Convolve.apply(x, self.weight, False, algorithm)
        return output if self.bias is None else output.add_(self.bias[:, None, None])


def accelerate(network: nn.Module) -> nn.Module:
    """Lay the network's convolutions out channels-last, and give the eligible ones the faster algorithm."""
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
            and (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
            and layer.in_channels in CHANNELS
            and layer.out_channels in CHANNELS
        ):
            layer.__class__ = WinogradConv2d
    return network.to(memory_format=torch.channels_last)
