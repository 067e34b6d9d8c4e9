"""The forms in which a DataModule or a user's DataLoader may give a batch."""

from typing import NamedTuple

from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.errors import UserError


class Unpacked(NamedTuple):
    x: Tensor  # (B, *shape)
    condition: Condition = None
    indices: Tensor | None = None  # (B,) places in the dataset, if the loader gives them


def unpack(batch: object) -> Unpacked:
    """Return the parts of a batch that is x, (x,), (x, condition) or (x, condition, indices)."""
    parts = batch if isinstance(batch, list | tuple) else [batch]
    if not (parts and isinstance(parts[0], Tensor) and parts[0].is_floating_point()):
        raise UserError(
            "A batch should be x or (x, condition), where x is a float tensor of about unit scale."
        )
    return Unpacked(*parts[:3])
