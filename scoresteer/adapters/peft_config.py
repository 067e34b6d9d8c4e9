"""What the settings that peft stores beside a LoRA mean for its update."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from scoresteer.errors import UserError

# Settings that are honoured, or that leave the trained update as its tensors give it. Any other setting that
# is in use is refused, so that a variant which peft gains later is not taken for a plain LoRA.
UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
PLAIN = {"peft_type": "LORA", "bias": "none"}
# Values of `init_lora_weights`. The second kind moves part of the base's weight into the first B A.
LEAVING_THE_BASE = ("true", "false", "gaussian", "orthogonal", "eva")
SPLITTING_THE_BASE = ("pissa", "olora")
NAMES = {"use_dora": "DoRA", "corda": "CorDA", "loftq": "LoftQ", "lora_ga": "LoRA-GA"}


class PeftConfig:
    """The settings of the LoRA in `path`. They are empty for a file that states none."""

    def __init__(self, settings: Mapping[str, object], path: Path) -> None:
        self.path = path
        self.alpha = settings.get("lora_alpha")
        self.alpha_pattern = settings.get("alpha_pattern") or {}
        self.rank_stabilised = bool(settings.get("use_rslora"))
        self.start = str(settings.get("init_lora_weights", True)).lower()
        if self.start not in (*LEAVING_THE_BASE, *SPLITTING_THE_BASE):
            raise self._refusal(f"init_lora_weights={self.start!r}", self.start)
        for key, value in settings.items():
            if value and key not in UNDERSTOOD and value != PLAIN.get(key):
                raise self._refusal(f"{key}={value!r}", key)

    def _refusal(self, setting: str, word: str = "") -> UserError:
        name = f" ({NAMES[word]})" if word in NAMES else ""
        return UserError(
            f"{self.path} is not a plain LoRA: it was trained with {setting}{name}. Merge it into its base "
            "with peft's merge_and_unload, and give that model."
        )

    def ratio(self, layer: str, rank: int, alpha: Tensor | None) -> float:
        """Return alpha / rank. alpha is the layer's own tensor, or else the config's, or else the rank."""
        try:
            stated = self._stated_alpha(layer, rank) if alpha is None else alpha
            if not isinstance(stated, Tensor | int | float | str):
                raise ValueError("it is not a number")
            found = float(stated)
        except (ValueError, RuntimeError, re.error) as error:
            raise UserError(f"{self.path} states an alpha that cannot be read ({error}).") from error
        return found / (rank**0.5 if self.rank_stabilised else rank)

    def _stated_alpha(self, layer: str, rank: int) -> object:
        if not isinstance(self.alpha_pattern, dict):
            raise ValueError("alpha_pattern is not a JSON object")
        for pattern, alpha in self.alpha_pattern.items():
            if alpha is not None and re.fullmatch(rf"(.*\.)?({pattern})", layer):
                return alpha
        return rank if self.alpha is None else self.alpha

    def update(self, layer: str, parts: Mapping[str, Tensor], weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return matrices A and B such that peft's layer has the weight W + B A, for the base's `weight` W.

        PiSSA and OLoRA train on W - B_0 A_0, so their update has twice their rank.
        """
        a = parts["A"].flatten(1)
        b = parts["B"].flatten(1)
        rank = len(a)
        ratio = self.ratio(layer, rank, parts.get("alpha"))
        if self.start in LEAVING_THE_BASE:
            return a, ratio * b
        if weight.ndim != 2:
            raise self._refusal(f"init_lora_weights={self.start!r} on the convolution {layer}")
        weight = weight.detach().float().cpu()
        if self.start == "pissa":  # the principal components (Meng et al., 2024)
            u, s, vh = torch.linalg.svd(weight, full_matrices=False)
            a_0 = vh[:rank]
            b_0 = u[:, :rank] * s[:rank]
        else:  # the first columns of a QR decomposition (Buyukakyuz, 2024)
            q, r = torch.linalg.qr(weight)
            a_0 = r[:rank]
            b_0 = ratio * q[:, :rank]
        return torch.cat([a, a_0]), torch.cat([ratio * b, -b_0], 1)
