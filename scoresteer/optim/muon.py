"""Muon (Jordan et al., 2024) for hidden matrices and fused AdamW for the rest, as one optimiser."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypedDict, cast

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from scoresteer import ranks
from scoresteer.settings.training import Optimizer

BUCKET = 2**26  # weights that are gathered and orthogonalised at a time, which bounds the memory for it
NARROWEST = 32  # a matrix with a shorter side is an input or output layer, where Muon loses


def orthogonalise(matrices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return about U V^T for each U S V^T in (N, rows, columns), by five quintic Newton-Schulz steps.

    The steps run in `dtype`, by default that of the matrices. The result stays in it: in bfloat16, that
    halves what the ranks exchange.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype).mT
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.to(dtype or x.dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def hidden_matrices(model: nn.Module) -> dict[Tensor, int]:
    """Return the weights of hidden linear and convolution layers, and how many matrices each one fuses."""
    return {
        layer.weight: getattr(layer, "parts", 1)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        and name.rpartition(".")[2] not in ("stem", "head")
        and min(len(layer.weight), layer.weight.shape[1:].numel()) >= NARROWEST
    }


class _Kind(NamedTuple):
    """What the parameters of one group have in common."""

    matrix: tuple[int, int] | None  # the shape of each matrix that Muon orthogonalises; None for AdamW
    bucket: int
    weight_decay: float
    lr_multiplier: float
    sharded: bool


class _Group(TypedDict):
    params: list[Tensor]
    matrix: tuple[int, int]
    bucket: int
    weight_decay: float
    lr: float
    betas: tuple[float, float]


def _by_kind(
    model: nn.Module, settings: Optimizer, lr_multipliers: Mapping[Tensor, float]
) -> dict[_Kind, list[Tensor]]:
    hidden = hidden_matrices(model) if settings.name == "muon" else {}
    groups = defaultdict(list)
    weights_so_far = 0
    trainable: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
    for p in trainable:
        matrix = (len(p) // hidden[p], p.shape[1:].numel()) if p in hidden else None
        weights_so_far += p.numel()
        kind = _Kind(
            matrix=matrix,
            bucket=weights_so_far // BUCKET if matrix else 0,
            weight_decay=settings.weight_decay if p.ndim > 1 else 0.0,
            lr_multiplier=lr_multipliers.get(p, 1.0),
            sharded=ranks.is_sharded(p),
        )
        groups[kind].append(p)
    return groups


def _gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


class Muon(torch.optim.Optimizer):
    """W <- W - lr 0.2 sqrt(max(rows, columns)) orthogonalise(Nesterov momentum).

    The factor gives the update AdamW's typical size (Liu et al., 2025). Matrices of one shape form a group
    and are orthogonalised as a batch. The state exists from the start, so a checkpoint is copied into it.
    While the device's boolean `skip` is true, a step changes nothing.

    Args:
        model: The module whose trainable parameters are optimised.
        settings: The config's `optimizer` section.
        dtype: That of `orthogonalise`.
        lr_multipliers: The multiples of the rate that some parameters get from `set_rate`.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Optimizer,
        dtype: torch.dtype | None = None,
        lr_multipliers: Mapping[Tensor, float] | None = None,
    ) -> None:
        kinds = _by_kind(model, settings, lr_multipliers or {})
        groups = [{"params": params, **kind._asdict()} for kind, params in kinds.items()]
        super().__init__(groups, {"lr": settings.lr, "betas": settings.betas})
        self.lr_multipliers = [kind.lr_multiplier for kind in kinds]
        self.dtype = dtype
        self.skip = torch.zeros((), dtype=torch.bool, device=self.param_groups[0]["params"][0].device)
        for kind, params in kinds.items():
            for p in params:
                self.state[p]["momentum"] = torch.zeros_like(p)
                if not kind.matrix:
                    self.state[p].update(square=torch.zeros_like(p), step=torch.zeros((), device=p.device))

    def set_rate(self, rate: float) -> None:
        """Give each group its multiple of the schedule's learning rate."""
        for group, multiplier in zip(self.param_groups, self.lr_multipliers, strict=True):
            group["lr"] = rate * multiplier

    def step(self, closure: Callable[[], object] | None = None) -> Any:
        loss = closure() if closure else None
        buckets = defaultdict(list)
        with torch.no_grad():
            for group in cast("list[_Group]", self.param_groups):
                params = [p for p in group["params"] if p.grad is not None]
                if not params:
                    continue
                if group["matrix"]:
                    buckets[group["bucket"]].append((params, group))
                else:
                    self._adamw(params, group)
            for members in buckets.values():
                directions = [self._directions(params, group) for params, group in members]
                updates = ranks.divide(partial(orthogonalise, dtype=self.dtype), directions)
                for (params, group), update in zip(members, updates, strict=True):
                    self._descend(params, group, update)
        return loss

    def _directions(self, params: list[Tensor], group: _Group) -> Tensor:
        """Return the Nesterov momenta, as a stack of whole matrices."""
        beta = group["betas"][0]
        momenta = [self.state[p]["momentum"] for p in params]
        # In a skipped step the momentum stands in for the gradient, and so stays as it is.
        grads = [torch.where(self.skip, self.state[p]["momentum"], _gradient(p)) for p in params]
        torch._foreach_lerp_(momenta, grads, 1 - beta)
        torch._foreach_lerp_(grads, momenta, beta)
        return torch.cat([ranks.whole(grad).reshape(-1, *group["matrix"]) for grad in grads])

    def _descend(self, params: list[Tensor], group: _Group, stack: Tensor) -> None:
        if group["weight_decay"]:
            torch._foreach_mul_(params, torch.where(self.skip, 1.0, 1 - group["lr"] * group["weight_decay"]))
        stack = stack.masked_fill(self.skip, 0).to(params[0].dtype)
        updates = stack.reshape(-1).split([p.numel() for p in params])
        shards = [ranks.shard_like(p, part.view(p.shape)) for p, part in zip(params, updates, strict=True)]
        torch._foreach_add_(params, shards, alpha=-0.2 * group["lr"] * max(group["matrix"]) ** 0.5)

    def _adamw(self, params: list[Tensor], group: _Group) -> None:
        beta1, beta2 = group["betas"]
        adamw(
            params,
            grads=[_gradient(p) for p in params],
            exp_avgs=[self.state[p]["momentum"] for p in params],
            exp_avg_sqs=[self.state[p]["square"] for p in params],
            max_exp_avg_sqs=[],
            state_steps=[self.state[p]["step"] for p in params],
            found_inf=self.skip.float(),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
        )
