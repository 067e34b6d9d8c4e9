"""Train residual adapters on a frozen base."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from scoresteer.models.tasks.adapting import AdapterTask
from scoresteer.models.tasks.task import Unread
from scoresteer.settings.model import Signature

if TYPE_CHECKING:
    from scoresteer.adapters import Adapter


class ResidualTask(AdapterTask):
    reads = ("adapter", "loss")
    section = "adapter"
    learns_conditions = True

    @classmethod
    def adapter_class(cls) -> type[Adapter]:
        from scoresteer.adapters import Residual

        return Residual

    def unread_by_choice(self) -> Iterator[Unread]:
        if self.config.adapter.targets:
            yield Unread(("adapter.bare_levels",), "adapter.targets", "adapter.targets names the blocks")

    def adapter(self, data: Signature) -> Adapter:
        from scoresteer.adapters import Residual

        return Residual(self.network_base, data.labels, data.vector_dim, **self.config.adapter.model_dump())
