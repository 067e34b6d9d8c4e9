"""A pass of the objective that is only measured. It needs no memory for weights, and no other rank."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from scoresteer.datamodules.unpacking import unpack
from scoresteer.diffusion.conditions import take
from scoresteer.diffusion.randomness import Randomness
from scoresteer.lightning_modules.objective import Objective
from scoresteer.networks.modes import evaluating
from scoresteer.optim.seeding import seeded

DEVIATION = 0.02  # of the stand-in weights, which keeps the activations finite


class Rehearsal:
    """The objective with a copy of its model that is neither compiled, sharded nor checkpointed.

    The copy's trainable weights are all views of one buffer, which is as large as the largest of them.
    """

    def __init__(self, module: Objective) -> None:
        self.module = module
        hollow = {name: p for name, p in module.ema.template.named_parameters() if p.is_meta}
        with seeded(0):
            values = DEVIATION * torch.randn(max((p.numel() for p in hollow.values()), default=0))
        self.buffers = _Buffers(values.to(module.device))
        self.model = module.ema.copy_with({name: self.buffers.like(p, p.dtype) for name, p in hollow.items()})
        self.model.to(module.device)
        self.weights = [self.model.get_parameter(name).requires_grad_() for name in hollow]
        for weight in self.weights:
            weight.register_post_accumulate_grad_hook(_drop_gradient)

    def run(self, batch: object, samples: int) -> None:
        """Run a forward and a backward pass on the batch's first samples, in the Trainer's precision."""
        x, condition, _ = unpack(batch)
        rows = torch.arange(samples, device=x.device)
        with evaluating(self.module), evaluating(self.model), seeded(0, x.device), _FreeCasts(self):
            with self.module.forward_context():
                randomness = Randomness.of(0, rows)
                figures, _ = self.module.losses(self.model, x[rows], take(condition, rows), randomness)
            if self.weights:
                figures["loss"].sum().backward(inputs=self.weights)


class _Buffers:
    """The same values in each dtype that is asked for."""

    def __init__(self, values: Tensor) -> None:
        self.by_dtype = {values.dtype: values}

    def like(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype not in self.by_dtype:
            self.by_dtype[dtype] = self.by_dtype[torch.float32].to(dtype)
        return self.by_dtype[dtype][: tensor.numel()].view(tensor.shape)


class _FreeCasts(TorchDispatchMode):
    """Answers autocast's cast of a weight with a view too. The casts would add up to half a model."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self.buffers = rehearsal.buffers
        self.weights = {id(weight) for weight in rehearsal.weights}

    def __torch_dispatch__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Tensor, ...] = (),
        kwargs: dict[str, torch.dtype] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if function is torch.ops.aten._to_copy.default and id(args[0]) in self.weights and "dtype" in kwargs:
            return self.buffers.like(args[0], kwargs["dtype"])
        return function(*args, **kwargs)


def _drop_gradient(weight: nn.Parameter) -> None:
    weight.grad = None
