"""Train an IP-Adapter on a frozen base."""

from __future__ import annotations

from typing import TYPE_CHECKING

from scoresteer.models.tasks.adapting import AdapterTask
from scoresteer.settings.model import Signature

if TYPE_CHECKING:
    from scoresteer.adapters import Adapter


class IPAdapterTask(AdapterTask):
    reads = ("ip_adapter", "loss")
    section = "ip_adapter"
    image_condition = "prompt_image"

    @classmethod
    def adapter_class(cls) -> type[Adapter]:
        from scoresteer.adapters import IPAdapter

        return IPAdapter

    def wants_labels(self) -> bool:
        return False  # beside a label, a prompt image would have little left to teach

    def encoders(self) -> dict[str, str]:
        return {"image_encoder": self.config.ip_adapter.encoder}

    def adapter(self, data: Signature) -> Adapter:
        from scoresteer.adapters import IPAdapter

        return IPAdapter(self.network_base, **self.config.ip_adapter.model_dump())
