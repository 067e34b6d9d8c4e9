"""How a frozen network learns of a condition that it was not built for."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from scoresteer.networks.layers import zeroed

HIDDEN = 64


class Offsets(nn.Module):
    """Maps a label and a vector to a (B, width) offset for each block: zero at first, and always for null.

    An offset for each block is learned from far fewer images than one that is added to the time embedding
    and reaches the blocks through frozen layers.

    Args:
        widths: The width of each block's offset.
        classes: Number of classes, or 0 for no labels.
        vector: Length of the vector, or 0 for none.
        rate: Multiplies the offsets, and so under Adam their learning rate.
    """

    def __init__(self, widths: Sequence[int], classes: int, vector: int, rate: float) -> None:
        super().__init__()
        self.widths = list(widths)
        self.rate = rate
        self.label = zeroed(nn.Embedding(classes, sum(widths))) if classes else None
        self.vector = nn.Linear(vector, HIDDEN) if vector else None
        self.spread = zeroed(nn.Linear(HIDDEN, sum(widths))) if vector else None

    def forward(self, u: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        total = u.new_zeros(len(u), sum(self.widths))
        if self.label is not None and "label" in given:
            label = given["label"]
            present = (label >= 0)[:, None]
            total = total + self.label(label.clamp(min=0)) * present
        if self.vector is not None and self.spread is not None and "vector" in given:
            vector = given["vector"].reshape(len(u), -1).to(u.dtype)
            present = ~vector[:, :1].isnan()
            # The features have the same total size as a one-hot label, whatever the vector's units.
            features = F.normalize(F.silu(self.vector(vector.nan_to_num())), p=1)
            total = total + self.spread(features) * present
        return (self.rate * total).split(self.widths, 1)
