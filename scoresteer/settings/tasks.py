"""Which parts of a config each task reads. What the table leaves out is read by every task."""

from typing import NamedTuple


class TaskKeys(NamedTuple):
    needs: tuple[str, ...]  # keys that must have a value
    reads: tuple[str, ...]  # sections, or single keys


# Fine-tuning drops no condition, and `loss.condition_dropout=0` says so.
_TUNING = ("finetuning", "lora", "loss.condition_dropout")
TASK_KEYS = {
    "dsm": TaskKeys((), ("model", "loss")),
    "classifier": TaskKeys(("base",), ("predictor", "loss.times")),
    "predictor": TaskKeys(("base",), ("predictor",)),
    "learned-h": TaskKeys(("base", "reward"), ("predictor", "h", "loss.times")),
    "lora": TaskKeys(("base",), ("lora", "loss")),
    "adapter": TaskKeys(("base",), ("adapter", "loss")),
    "controlnet": TaskKeys(("base",), ("controlnet", "loss")),
    "ip-adapter": TaskKeys(("base",), ("ip_adapter", "loss")),
    "ddpo": TaskKeys(("base", "reward"), (*_TUNING, "ddpo")),
    "draft": TaskKeys(("base", "reward"), (*_TUNING, "draft")),
    "adjoint": TaskKeys(("base", "reward"), _TUNING),
}
TASK_SECTIONS = sorted({part.partition(".")[0] for keys in TASK_KEYS.values() for part in keys.reads})
