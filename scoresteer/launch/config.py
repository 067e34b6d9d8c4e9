"""The config: a preset or a YAML file, with overrides from the command line."""

import io
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt
from ruamel.yaml import YAML, YAMLError

from scoresteer.errors import UserError, suggest
from scoresteer.records.run import Run
from scoresteer.settings import adaptation, job, steering, training
from scoresteer.settings import finetuning as tuning
from scoresteer.settings.data import Data
from scoresteer.settings.evaluation import Evaluation, Seed
from scoresteer.settings.model import Architecture
from scoresteer.settings.section import Section

PRESETS = Path(str(resources.files("scoresteer.launch") / "presets"))
BUNDLED = "bundled:fashion-mnist"  # as data.path, the images that ship with the package
LARGEST = 2**20  # bytes of a config file
MOST_KEYS = 10_000  # YAML's aliases let a small file stand for far more

# Keys that name a file or folder. Those that could also be a hub id count as one only if it exists.
PATHS = ("data.path", "data.validation")
PATHS_OR_IDS = ("base", "data.autoencoder", "data.text_encoder", "evaluation.weights", "ip_adapter.encoder")
# The keys that a task needs. It refuses those that only other tasks read.
NEEDS = {"classifier": ("base",), "predictor": ("base",), "learned-h": ("base", "reward")}
NEEDS |= dict.fromkeys(adaptation.TASKS, ("base",)) | dict.fromkeys(tuning.TASKS, ("base", "reward"))
# What a base's data lends to a job that names no data of its own.
INHERITED = ("path", "validation", "size", "channels", "flip", "autoencoder", "fields")


class Config(Section):
    task: Literal[
        "dsm",
        "classifier",
        "predictor",
        "learned-h",
        "lora",
        "adapter",
        "controlnet",
        "ip-adapter",
        "ddpo",
        "draft",
        "adjoint",
    ] = "dsm"
    """What to train: a denoiser by denoising score matching, or a network that guides, adapts or
    fine-tunes `base`."""
    base: str | None = None
    """The model to steer: a run, checkpoint, export, diffusers folder or hub id. A run lends its data."""
    base_step: NonNegativeInt | None = None
    """The checkpoint of the run `base` to use. By default its newest when training starts."""
    base_digest: str | None = None
    """The hash that the base's weights must have. Training fills it in."""
    reward: str | None = None
    """file.py:function, a predictor's run, jpeg, classifier:MODEL, similarity:IMAGE or inpaint:IMAGE,MASK."""
    pins: dict[str, str] = Field(default_factory=dict)
    """Hashes and hub revisions of the other models that the run depends on. Training fills them in."""
    seed: Seed = 0
    """Seed of the initial weights, the order of the data and the training noise."""
    data: Data | None = None
    model: Architecture = Architecture()
    predictor: steering.Predictor = steering.Predictor()
    h: steering.H = steering.H()
    lora: adaptation.LoRA = adaptation.LoRA()
    adapter: adaptation.Residual = adaptation.Residual()
    controlnet: adaptation.ControlNet = adaptation.ControlNet()
    ip_adapter: adaptation.IPAdapter = adaptation.IPAdapter()
    finetuning: tuning.Finetuning = tuning.Finetuning()
    ddpo: tuning.DDPO = tuning.DDPO()
    draft: tuning.DRaFT = tuning.DRaFT()
    loss: training.Loss = training.Loss()
    optimizer: training.Optimizer = training.Optimizer()
    ema: training.Average = training.Average()
    execution: training.Execution = training.Execution()
    trainer: job.Trainer = job.Trainer()
    evaluation: Evaluation = Evaluation()
    checkpoint: job.Checkpoint = job.Checkpoint()
    wandb: job.Wandb = job.Wandb()
    slurm: job.Slurm = job.Slurm()
    nightly: job.Nightly = job.Nightly()

    def check_batch(self, ranks: int) -> None:
        if self.data:
            self.data.micro_batch(ranks, self.trainer.accumulate_grad_batches)

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def yaml(self) -> str:
        writer = YAML(typ="safe", pure=True)
        writer.default_flow_style = False
        writer.representer.sort_base_mapping_type_on_output = False
        writer.dump(self.plain(), text := io.StringIO())
        return text.getvalue()


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat: dict[str, Any] = {}
    if prefix.count(".") > 8:
        raise UserError(f"The config nests too deeply, at {prefix[:-1]}.")
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
        if len(flat) > MOST_KEYS:
            raise UserError(f"The config has over {MOST_KEYS:,} keys, at {prefix}{key}.")
    return flat


def read_keys(source: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The dotted keys of a file or preset, with `key=value` overrides applied."""
    keys = flatten(_read_file(source))
    # A section with nothing under it is YAML's null.
    keys = {
        k: v for k, v in keys.items() if v is not None or not hasattr(getattr(Config(), k, None), "given")
    }
    overridden: set[str] = set()
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"{override!r} is not an override. Write key=value, such as optimizer.lr=1e-4.")
        changes = flatten({key: _value(key, text)})
        replaced = tuple(f"{changed}." for changed in changes)
        keys = {k: v for k, v in keys.items() if not k.startswith(replaced)} | changes
        overridden |= changes.keys()
    unused = "model.transformer." if keys.get("model.backbone") == "unet" else "model.unet."
    if "model.backbone" not in overridden and (idle := [k for k in overridden if k.startswith(unused)]):
        raise UserError(
            f"{idle[0]} would have no effect, as this config has another model.backbone. Set that too."
        )
    return keys


def _read_file(source: str) -> dict[str, Any]:
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
    path = Path(source).expanduser()
    if not path.is_file():
        if source not in presets:
            raise UserError(f"{source!r} is neither a config file nor a preset. {suggest(source, presets)}")
        path = presets[source]
    if path.stat().st_size > LARGEST:
        raise UserError(f"{path} is over 1 MB, too large for a config. Give a YAML file or a preset's name.")
    try:
        values = YAML(typ="safe", pure=True).load(path)
    except YAMLError as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise UserError(f"{path}{line}: not valid YAML in UTF-8: {problem}.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} should hold `key: value` lines, such as `seed: 0`.")
    return values


def _value(key: str, text: str) -> Any:
    """Text stays text, for its key's type to convert; but lists, null and Lightning's own keys are YAML."""
    section, _, name = key.partition(".")
    untyped = key.startswith("model.arguments.") or (
        section == "trainer" and name not in job.Trainer.model_fields
    )
    if untyped or text == "null" or (text[:1] + text[-1:] in ("[]", "{}")):
        try:
            return YAML(typ="safe", pure=True).load(text)
        except YAMLError:
            pass  # a brace pattern or a glob, then
    return text


def build_config(keys: Mapping[str, Any]) -> Config:
    """The checked config of a training job. Paths become absolute, so that it works from any folder."""
    nested: dict[str, Any] = {"data": {}}
    for key, value in _completed(keys).items():
        *sections, name = key.split(".")
        place = nested
        for depth, section in enumerate(sections):
            if not isinstance(place := place.setdefault(section, {}), dict):
                raise UserError(
                    f"{'.'.join(sections[: depth + 1])!r} has a value, so {key!r} cannot be set too."
                )
        place[name] = _anchored(key, value)
    config = Config(**nested)
    if config.trainer.max_steps is None and config.trainer.max_time is None:
        raise UserError("Training needs a budget: set trainer.max_steps or trainer.max_time.")
    if config.task in (*tuning.TASKS, "learned-h") and config.trainer.strategy == "fsdp":
        raise UserError(f"The task {config.task!r} runs under DDP only. Leave out trainer.strategy.")
    return config


def _completed(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys, checked against the task, with the base's data where they name none."""
    task = str(keys.get("task", "dsm"))
    for key in ("base", "reward"):
        if key in NEEDS.get(task, ()) and not keys.get(key):
            raise UserError(f"The task {task!r} needs the key {key!r}: add {key}=VALUE.")
        if keys.get(key) and key not in NEEDS.get(task, ()):
            raise UserError(
                f"The task {task!r} has no use for {key!r}. Remove the key, or choose another preset."
            )
    if not keys.get("base") and (keys.get("base_step") or keys.get("base_digest")):
        raise UserError(f"The task {task!r} has no base to pin. Remove base_step and base_digest.")
    if keys.get("data.path") or not keys.get("base"):
        return dict(keys)
    if not (run := Run(str(keys["base"]))).identity.exists():
        if task in tuning.TASKS:
            return dict(keys) | {"data.path": tuning.NO_DATA}
        raise UserError(f"base={keys['base']} is not a run, so it lends no data. Check it, or set data.path.")
    data = run.describe()["config"]["data"]
    if task in tuning.TASKS and Data(path=data["path"]).is_arrays:
        return dict(keys) | {"data.path": tuning.NO_DATA}
    return flatten({"data": {name: data[name] for name in INHERITED}}) | dict(keys)


def _anchored(key: str, value: Any) -> Any:
    if key in PATHS and re.search(r"://([^/]*:[^/]*@|.*\?.*=)", str(value)):
        raise UserError(
            f"{key} holds a password or token, which would be copied into the run, its checkpoints and W&B. "
            "Give the plain URL, and put the credentials in fsspec's configuration."
        )
    if key in ("reward", "model.network") and isinstance(value, str):
        return steering.anchored_reward(value)
    if key == "data.path" and value == tuning.NO_DATA:
        return value
    if not isinstance(value, str) or not value or "://" in value or value.startswith((BUNDLED, "pipe:")):
        return value
    path = Path(value).expanduser()
    return str(path.absolute()) if key in PATHS or (key in PATHS_OR_IDS and path.exists()) else value
