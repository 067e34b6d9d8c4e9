"""Frozen 3x3 convolutions with a quarter of the multiplications, on CPUs (Lavin and Gray, 2016).

Each 4x4 tile of the output is A^T [(G w G^T) * (B^T d B)] A, for the 6x6 tile d of the input. Over a batch
that is a sparse map, 36 matrix products and another sparse map. With frozen weights the backward pass is
the same three steps transposed, so it needs no saved activation.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity; they round less than the usual 0, +-1, +-2
PIXELS = 4096  # at a time, to stay in the cache
FEWEST_TILES = 32  # below this, transforming the kernel costs more than it saves
CHANNELS = range(64, 513)  # narrower layers gain nothing, and wider ones' kernels fall out of the cache


def _powers(count: int) -> Tensor:
    """(6, count): evaluates a polynomial with that many coefficients at the points."""
    finite = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(count)
    return torch.cat([finite, torch.eye(count)[-1:]])


_KERNEL = torch.kron(_powers(3), _powers(3)).float()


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


@lru_cache(maxsize=32)
def _maps(shape: tuple[int, int, int], side: int) -> tuple[_Sparse, _Sparse]:
    """From (B, H, W) pixels to 36 values per tile, and its transpose: for inputs (side 6) or outputs (4)."""
    count, margin = torch.Size(shape).numel(), (side - 4) // 2
    padding = (margin, margin + -shape[2] % 4, margin, margin + -shape[1] % 4)
    pixels = F.pad(torch.arange(count).view(shape), padding, value=-1)
    pixels = pixels.unfold(1, side, 4).unfold(2, side, 4).reshape(-1, side**2)
    matrix = (_powers(6).inverse().T if side == 6 else _powers(4)).contiguous()
    matrix = torch.kron(matrix, matrix)
    point, place = (matrix.abs() > 1e-9).nonzero().T
    tile, entry = (pixels[:, place] >= 0).nonzero().T
    point, place, tiles = point[entry], place[entry], len(pixels)
    pixel, values = pixels[tile, place], matrix[point, place]
    return (
        _Sparse.of(tile * 36 + point, pixel, values, 36 * tiles),
        _Sparse.of(pixel, point * tiles + tile, values, count),
    )


class _Convolve(torch.autograd.Function):
    """`sides` is (6, 4) for the convolution, and (4, 6) for its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, sides: tuple[int, int]) -> Tensor:
        ctx.transposed, parts = (weight, sides[::-1]), []
        # G w G^T as (36, inputs, outputs). To keep it would take four times the weights' memory.
        kernel = torch.bmm(_KERNEL.expand(len(weight), -1, -1), weight.flatten(2).mT).transpose(0, 1)
        kernel = kernel.mT if sides[0] == 6 else kernel
        for part in x.permute(0, 2, 3, 1).split(max(1, PIXELS // x.shape[2:].numel())):
            shape = part.shape[:3]
            tiles = _maps(shape, sides[0])[0] @ part.contiguous().flatten(0, 2)
            products = torch.bmm(tiles.unflatten(0, (-1, 36)).transpose(0, 1), kernel)
            parts.append((_maps(shape, sides[1])[1] @ products.flatten(0, 1)).unflatten(0, shape))
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).permute(0, 3, 1, 2).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Convolve.apply(gradient, *ctx.transposed), None, None


class WinogradConv2d(nn.Conv2d):
    """An ordinary convolution, except in float32 on a CPU while its weight is frozen."""

    def forward(self, x: Tensor) -> Tensor:
        tiles = len(x) * (x.shape[2] // 4) * (x.shape[3] // 4)
        plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        worth = tiles >= FEWEST_TILES and not torch.compiler.is_compiling()
        if self.weight.requires_grad or not (plain and worth):
            return super().forward(x)
        output = _Convolve.apply(x, self.weight, (6, 4))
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
