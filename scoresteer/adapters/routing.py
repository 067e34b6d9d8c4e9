"""Which part of a condition each adapter of a stack reads, and which part the base reads."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from scoresteer.adapters.adapter import Adapter, ImageAdapter
from scoresteer.diffusion.denoiser import Denoiser, class_indices
from scoresteer.errors import UserError


class Routing(nn.Module):
    """Splits one condition among its readers, which are the adapters in order and then the base.

    Attributes:
        classes: The given `classes`, then the adapters', then the base's, matched by name.
        conditions: All the fields that any reader takes.
        image_fields: The field that each `ImageAdapter` reads, in order. If two adapters read one kind, the
            second's field is `control_2` or `prompt_image_2`.
    """

    labels: Tensor

    def __init__(self, adapters: Sequence[Adapter], base: Denoiser, classes: Sequence[str]) -> None:
        super().__init__()
        readers: list[Adapter | Denoiser] = [*adapters, base]
        # For each reader, the field of the whole condition that it reads under each of its own names.
        self.sources = [{name: name for name in reader.conditions} for reader in readers]
        self.image_fields: list[str] = []
        for k, adapter in enumerate(adapters):
            if isinstance(adapter, ImageAdapter):
                [name] = adapter.conditions
                earlier = sum(field.startswith(name) for field in self.image_fields)
                field = f"{name}_{earlier + 1}" if earlier else name
                self.image_fields.append(field)
                self.sources[k] = {name: field}
        names = [name for reader in readers for name in reader.conditions]
        self.conditions = tuple(dict.fromkeys([*names, *self.image_fields]))

        known = [list(reader.classes) if "label" in reader.conditions else [] for reader in readers]
        before_base = dict.fromkeys([*classes, *(name for own in known[:-1] for name in own)])
        self.classes = list(dict.fromkeys([*before_base, *known[-1]]))
        self.classes_before_base = len(before_base)
        self.base_indices_moved = self.classes[: len(base.classes)] != base.classes
        labels = [_own_labels(own, self.classes) for own in known]
        self.register_buffer("labels", torch.tensor(labels), persistent=False)

    def share(self, given: Mapping[str, Tensor], reader: int) -> dict[str, Tensor]:
        """Return the fields that the reader of this index takes, under its own names and labels."""
        share = {name: given[field] for name, field in self.sources[reader].items() if field in given}
        if "label" in share:
            share["label"] = self.labels[reader][share["label"]]
        return share

    def read_labels(self, words: Sequence[str]) -> Tensor:
        """Return (n,) labels for class names, or for indices unless they are the base's and have moved."""
        labels = class_indices(words, self.classes)
        for word, label in zip(words, labels.tolist(), strict=True):
            is_index = word not in self.classes
            if is_index and self.base_indices_moved and label >= self.classes_before_base:
                raise UserError(
                    f"The adapter's classes come first, so give the base's class {word} by its name."
                )
        return labels


def _own_labels(own: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Return a reader's own label for each of the `classes`, and then for the null label.

    A class that the reader lacks is null to it.
    """
    indices = {name: k for k, name in enumerate(own)}
    return [*(indices.get(name, -1) for name in classes), -1]
