"""Networks that read a sample and give a few numbers: class logits, a regression, or log h."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from scoresteer.diffusion.conditions import per_sample
from scoresteer.diffusion.denoiser import network_inputs
from scoresteer.diffusion.schedules import Schedule
from scoresteer.errors import UserError
from scoresteer.networks.embedding import TimeEmbedding

SMALLEST_SIDE = 4


class _Block(nn.Module):
    """A residual block, scaled and shifted by the time. It is smooth, and mixes no samples."""

    def __init__(self, width: int, time: int, kernel: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(1, width)
        self.film = nn.Linear(time, 2 * width)
        self.first = nn.Conv2d(width, width, kernel, padding=kernel // 2)
        self.second = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        gain, shift = self.film(time)[..., None, None].chunk(2, 1)
        h = self.first(silu(self.norm(x)))
        return x + self.second(silu(h * (1 + gain) + shift))


class Encoder(nn.Module):
    """Maps x (B, *shape) and noise fractions u (B,) to (B, outputs).

    Images are halved down to a side of about 4, with `blocks` residual blocks at each size, the first of
    `width` channels. Samples of other shapes are taken as one pixel, which makes the network an MLP.
    """

    def __init__(self, shape: Sequence[int], outputs: int, width: int = 32, blocks: int = 1) -> None:
        super().__init__()
        self.takes_images = len(shape) == 3
        self.time = TimeEmbedding(2 * width)
        self.downs = nn.ModuleList()
        self.stages = nn.ModuleList()
        channels, rows, columns = shape if self.takes_images else (math.prod(shape), 1, 1)
        kernel = 3 if self.takes_images else 1
        while len(self.downs) < 2 or max(rows, columns) > SMALLEST_SIDE:
            wider = width * min(2 ** len(self.downs), 8)
            self.downs.append(nn.Conv2d(channels, wider, kernel, stride=2, padding=kernel // 2))
            self.stages.append(nn.ModuleList(_Block(wider, 2 * width, kernel) for _ in range(blocks)))
            channels = wider
            rows = math.ceil(rows / 2)
            columns = math.ceil(columns / 2)
        self.head = nn.Linear(channels * rows * columns, outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        if not self.takes_images:
            x = x.reshape(len(x), -1, 1, 1)
        time = silu(self.time(u))
        for down, stage in zip(self.downs, self.stages, strict=True):
            x = down(x)
            for block in stage.children():
                x = block(x, time)
        return self.head(silu(x).flatten(1))


class Predictor(nn.Module):
    """f(x) of clean samples or, given a `schedule`, f(x_t, t). `classes` may name the outputs.

    `network(x, u)` takes the `network_inputs`, and is by default an `Encoder`. A noisy predictor is
    bias + alpha / sqrt(alpha^2 + sigma^2) network(x, u): what x_t says about x_0 fades in just that way,
    so the gradient stays sound when guidance divides it by alpha.
    """

    def __init__(
        self,
        shape: Sequence[int],
        outputs: int,
        schedule: Schedule | None = None,
        classes: Sequence[str] = (),
        network: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.schedule = schedule
        self.classes = list(classes)
        self.network = Encoder(shape, outputs) if network is None else network
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, t: Tensor | None = None) -> Tensor:
        if x.shape[1:] != self.shape:
            raise UserError(
                f"The guide was trained on shape {self.shape}, and these have {tuple(x.shape[1:])}. "
                "Train it with base= set to this model."
            )
        if self.schedule is None or t is None:
            return self.bias + self.network(x, x.new_zeros(len(x)))
        alpha, sigma = self.schedule(per_sample(t, x.flatten(1)))
        output = self.network(*network_inputs(self.schedule, x, t)).float()
        return self.bias + alpha / torch.hypot(alpha, sigma) * output


class LogH(Predictor):
    """log h(t, x), with one output for each label that its reward can aim at, or else a single one.

    `offset` is a first guess at log Z, so that the network learns numbers near 0 whatever the reward's size.
    """

    offset: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        schedule: Schedule,
        classes: Sequence[str] = (),
        network: nn.Module | None = None,
    ) -> None:
        super().__init__(shape, max(1, len(classes)), schedule, classes, network)
        self.register_buffer("offset", torch.zeros(len(self.bias)))

    def forward(self, x: Tensor, t: Tensor | None = None) -> Tensor:
        return self.offset + super().forward(x, t)
