"""The part of a model that training changes: what checkpoints, EMAs and exports hold."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from scoresteer import ranks
from scoresteer.cache import repr_hash
from scoresteer.errors import UserError
from scoresteer.files import write_bytes


def trained_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the trainable parameters, and the stored buffers unless they belong to a frozen base."""
    parameters = dict(model.named_parameters())
    state: dict[str, Tensor] = {name: p for name, p in parameters.items() if p.requires_grad}
    owners = {name.rpartition(".")[0] for name in state}
    stored = model.state_dict()
    all_trained = len(state) == len(parameters)
    for name, buffer in model.named_buffers():
        if name in stored and (all_trained or name.rpartition(".")[0] in owners):
            state[name] = buffer
    return state


def collect(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return whole tensors on rank 0's CPU, from ones that may be sharded. Every rank must call it."""
    collected = {}
    for name, tensor in state.items():
        whole = ranks.whole(tensor.detach())
        if ranks.rank() == 0:
            collected[name] = whole.cpu()
    return collected


def check_fit(state: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]) -> None:
    """Refuse saved tensors, given by their shapes, unless all names and shapes are those of the live ones."""
    wrong = sorted(state.keys() ^ shapes.keys())
    if not wrong:
        wrong = [name for name in state if state[name].shape != shapes[name]]
    if wrong:
        raise UserError(f"The saved weights do not fit the model: {len(wrong)} differ, such as {wrong[0]!r}.")


@torch.no_grad()
def copy_into(state: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Overwrite live, perhaps sharded, tensors with saved whole ones. Names and shapes must all match."""
    check_fit(state, {name: tensor.shape for name, tensor in saved.items()})
    for name, tensor in state.items():
        tensor.copy_(ranks.shard_like(tensor, saved[name].to(tensor.device)))


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write the tensors as a safetensors file, whole or not at all."""
    contiguous = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, safetensors.torch.save(contiguous))


def digest(state: Mapping[str, Tensor]) -> str:
    """Return a short hash of the names and the values."""
    sha = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        sha.update(name.encode())
        sha.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return sha.hexdigest()[:16]


def short_hash(*parts: object) -> str:
    """Return 16 hexadecimal digits that depend on the `repr` of the parts."""
    return repr_hash(parts)[:16]
