"""Low-rank adaptation (Hu et al., 2022), on peft's layers."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scoresteer.adapters.adapter import Adapter, Call, Gain, scaled, sharing
from scoresteer.adapters.anatomy import MODULATIONS, coarse, kind_of, matching, targeted
from scoresteer.adapters.offsets import Offsets
from scoresteer.errors import UserError, require
from scoresteer.settings import adaptation

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
TARGETS = {
    "Transformer": ("attention.*", "cross.*", "modulation", "gate", "up", "down"),
    "UNet": ("attention.*", "cross.*", "modulation"),
    "UNet2DModel": (*ATTENTION, "time_emb_proj"),
    "DiTTransformer2DModel": (*ATTENTION, "ff.*"),
    "UNet2DConditionModel": ATTENTION,
}


def adaptable(network: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}


def default_targets(network: nn.Module) -> list[str]:
    """The backbone's attention and modulation layers. For a network of your own, every layer."""
    patterns = TARGETS.get(kind_of(network), ("*",))
    names = matching(adaptable(network), patterns)
    return names if patterns == ATTENTION else coarse(network, names)


class LoRA(Adapter):
    """W <- W + strength (alpha / rank) B A, with B zero at first.

    `classes` and `vector` (a length) are conditions for it to learn: their `Offsets` are added to the layers
    that carry the time into each block. `layers` are whole names, in place of `targets`. `settings` are the
    keys of the config's `lora` section.
    """

    settings: adaptation.LoRA

    def __init__(
        self,
        base: Any,
        classes: Sequence[str] = (),
        vector: int = 0,
        layers: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        self.settings = given = adaptation.LoRA(**settings)
        super().__init__(base, given, classes, vector)
        known = adaptable(base.network)
        self.layers = list(layers) or (
            targeted(known, given.targets, "lora.targets") if given.targets else default_targets(base.network)
        )
        # (A, B) by layer. They are registered where they run, in the network, and so shard with its blocks.
        injected = self._inject(sharing(base.network), "new")
        self.factors = {name: (m.lora_A["new"], m.lora_B["new"]) for name, m in injected.items()}
        for down, _ in self.factors.values():
            down.register_forward_hook(self._scale)
        self.sites = coarse(base.network, matching(known, MODULATIONS)) if self.conditions else []
        if self.conditions and not self.sites:
            raise UserError(
                f"A new condition enters by layers named {' or '.join(MODULATIONS)}; the base has none."
            )
        widths = [len(known[name].weight) for name in self.sites]
        self.offsets = Offsets(widths, len(classes), vector, given.condition_rate) if self.sites else None

    def config(self) -> Any:
        rank, targets = self.settings.rank, "|".join(map(re.escape, self.layers))
        kind = require("peft", "pretrained").LoraConfig
        return kind(r=rank, lora_alpha=self.settings.alpha or rank, target_modules=targets)

    def _inject(self, network: Any, name: str) -> dict[str, Any]:
        require("peft", "pretrained").inject_adapter_in_model(self.config(), network, name)
        del network.peft_config  # peft would warn of a second adapter
        return {path: network.get_submodule(path) for path in self.layers}

    def attach(self, network: nn.Module) -> None:
        earlier = {name for m in network.modules() for name in getattr(m, "lora_A", ())}
        name = f"a{len(earlier)}"
        for path, layer in self._inject(network, name).items():
            layer.lora_A[name], layer.lora_B[name] = self.factors[path]
            layer.gains = getattr(layer, "gains", {}) | {name: self._gain}  # for blocks that merge the update
        for module in network.modules():
            if hasattr(module, "lora_A"):
                module.set_adapter([*sorted(earlier), name])  # type: ignore[operator]
        for k, site in enumerate(self.sites):
            network.get_submodule(site).register_forward_hook(partial(self._offset, k))

    def prepare(self, u: Tensor, given: dict[str, Tensor], gain: Gain) -> Call:
        return Call(gain=gain, offsets=self.offsets(u, given) if self.offsets else ())

    def _gain(self) -> Gain:
        return self.call.get("gain", 0.0) - int(self.settings.merged)

    def _scale(self, module: nn.Module, args: tuple, low: Tensor) -> Tensor:
        return scaled(low, self._gain())

    def _offset(self, k: int, module: nn.Module, args: tuple, output: Tensor) -> Tensor | None:
        if not self.call:
            return None
        return output + scaled(self.call["offsets"][k], self.call["gain"]).view_as(output).to(output.dtype)

    def weights(self) -> list[nn.Parameter]:
        return [*self.parameters(), *(factor.weight for pair in self.factors.values() for factor in pair)]

    def matrices(self) -> dict[str, tuple[Tensor, Tensor]]:
        """(A, B) by layer, with alpha / rank folded into B, so that no reader can get the strength wrong."""
        ratio = (self.settings.alpha or self.settings.rank) / self.settings.rank
        return {name: (a.weight.detach(), ratio * b.weight.detach()) for name, (a, b) in self.factors.items()}

    @torch.no_grad()
    def merge_into(self, network: nn.Module) -> None:
        """Add the updates to the weights of a network like the base's."""
        for name, (a, b) in self.matrices().items():
            weight = network.get_parameter(f"{name}.weight")
            weight.add_((b.flatten(1) @ a.flatten(1)).view(weight.shape))
