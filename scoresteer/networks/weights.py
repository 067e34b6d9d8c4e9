"""The part of a model that training changes: what checkpoints, averages and exports hold."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from scoresteer import ranks
from scoresteer.errors import UserError


def trained_state(model: nn.Module) -> dict[str, Tensor]:
    """The trainable parameters, and the stored buffers unless they belong to a frozen base."""
    parameters = dict(model.named_parameters())
    state: dict[str, Tensor] = {name: p for name, p in parameters.items() if p.requires_grad}
    owners, stored = {name.rpartition(".")[0] for name in state}, model.state_dict()
    all_trained = len(state) == len(parameters)
    for name, buffer in model.named_buffers():
        if name in stored and (all_trained or name.rpartition(".")[0] in owners):
            state[name] = buffer
    return state


def collect(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole tensors on rank 0's CPU, from ones that may be sharded. Every rank must call it."""
    wholes = ((name, ranks.whole(tensor.detach())) for name, tensor in state.items())
    return {name: tensor.cpu() for name, tensor in wholes if ranks.rank() == 0}


@torch.no_grad()
def copy_into(state: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Overwrite live, perhaps sharded, tensors with saved whole ones. Names and shapes must all match."""
    wrong = sorted(state.keys() ^ saved.keys()) or [n for n in state if state[n].shape != saved[n].shape]
    if wrong:
        raise UserError(f"The saved weights do not fit the model: {len(wrong)} differ, such as {wrong[0]!r}.")
    for name, tensor in state.items():
        tensor.copy_(ranks.shard_like(tensor, saved[name].to(tensor.device)))


def digest(state: Mapping[str, Tensor]) -> str:
    """A short hash of names and values."""
    sha = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        sha.update(name.encode())
        sha.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return sha.hexdigest()[:16]
