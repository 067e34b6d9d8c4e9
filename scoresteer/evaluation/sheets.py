"""Contact sheets."""

from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from scoresteer.files import atomic

ROWS = 10
COLUMNS = 6


def preview_layout(labels: Tensor) -> tuple[Tensor, list[int]]:
    """Return a (rows, columns) table of the samples to show, with -1 for gaps, and each row's class."""
    classes = labels[labels >= 0].unique()[:ROWS].tolist()
    if classes:
        rows = [(labels == label).nonzero()[:COLUMNS, 0] for label in classes]
    else:
        rows = list(torch.arange(min(len(labels), ROWS * COLUMNS)).split(COLUMNS))
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1), classes


def to_image(pixels: Tensor) -> Image.Image:
    """Return a uint8 (C, H, W) tensor as a PIL image."""
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def save_sheet(path: Path, table: Tensor, filled: Tensor) -> None:
    """Write uint8 images (rows, columns, C, H, W) as one PNG, with white where not `filled`."""
    table = F.pad(table.masked_fill(~filled[..., None, None, None], 255), (1, 1, 1, 1), value=255)
    with atomic(path) as file:
        to_image(table.permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)).save(file, "PNG")
