"""A model to give away: its averaged weights, what rebuilds it, and how it scored."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from scoresteer import trusted
from scoresteer.adapters.layouts import save_tensors, write_stock
from scoresteer.errors import UserError
from scoresteer.files import write_json, write_text
from scoresteer.models import bases, places
from scoresteer.models.card import adapter_notes, model_card, quoted, tuning_notes
from scoresteer.models.loading import (
    EXPORT_INDEX,
    EXPORT_WEIGHTS,
    open_model,
    read_stored,
    results_of,
    with_average,
)
from scoresteer.networks.identity import base_digest
from scoresteer.networks.pretrained.pipeline import Pipeline
from scoresteer.records.result import Result
from scoresteer.records.run import FORMAT_VERSION
from scoresteer.settings.adaptation import TASKS
from scoresteer.settings.config import Config

log = logging.getLogger(__name__)

# They describe the owner's machines, and loading needs none of them.
PRIVATE = ("data", "reward", "slurm", "wandb", "nightly", "checkpoint", "trainer")
ORIGINS = ("_name_or_path", "name_or_path", "special_tokens_map_file", "tokenizer_file")
SOLVING = {"steps", "sampler", "interval"}


def write_export(
    source: Path,
    step: int | None,
    out: Path,
    merge: bool = False,
    ema: float | None = None,
    with_base: bool = False,
) -> int:
    """Returns the step that was exported. A failure leaves nothing in `out` that would stop a second try."""
    before = set(out.glob("*"))
    try:
        return _export(source, step, out, merge, ema, with_base, depth=1)
    except BaseException:
        for path in set(out.glob("*")) - before:
            (shutil.rmtree if path.is_dir() else Path.unlink)(path)
        raise


def _export(
    source: Path, step: int | None, out: Path, merge: bool, ema: float | None, with_base: bool, depth: int
) -> int:
    """`depth` is 1 for the export itself, 2 for the base that it holds, and so on."""
    stored, run = read_stored(source, step)
    if stored is None:
        raise UserError(
            f"{source} is not a run. Give the --out folder of `train`, or one of its checkpoints."
        )
    stored = with_average(stored, ema)
    if run:  # the base may have moved since the checkpoint
        stored["config"]["base"] = run.describe()["config"].get("base")
    adapter, config = None, Config(**stored["config"])
    if config.task in TASKS:
        at = stored["step"] if run and source.is_dir() else None
        model = open_model(source, at, torch.device("cpu"), ema).model
        [adapter] = model.stack
    if merge and (not hasattr(adapter, "merge_into") or config.lora.merged):
        raise UserError(
            f"Only a LoRA or a full fine-tuning can be merged, and only once. Leave out --merge for {source}."
        )
    if adapter and merge and not adapter.conditions and adapter.fade is None:
        _write_merged(adapter, config, out, depth)
        return stored["step"]
    if merge:  # weights cannot hold its new conditions or its fading, so it stays, on the merged base
        merged = _write_merged(adapter, config, out / "base", depth + 1)
        stored["config"] |= {"base": "./base", "base_step": None, "base_digest": merged}
        stored["config"]["lora"]["merged"] = True
    elif with_base:
        if not (config.base and bases.is_ours(config.base)):
            raise UserError(f"{source} has no base that is a run or an export, so leave out --with-base.")
        if adapter is None:  # a guide opens without its base, so that has not been verified
            bases.open_base(config)
        name, pinned = bases.source(config)
        _export(Path(name), pinned, out / "base", False, None, False, depth + 1)
        stored["config"]["base"] = "./base"
    elif config.base and bases.is_ours(config.base):
        log.info("The export needs the base %s, and does not hold it. --with-base adds it.", config.base)
    notes = (
        adapter_notes(adapter, None if merge else write_stock(adapter, model.base, out)) if adapter else []
    )
    _write(stored, out, depth, results_of(run, stored), [*notes, *tuning_notes(config)])
    return stored["step"]


def _write(
    stored: dict[str, Any], out: Path, depth: int, results: Sequence[Result], notes: Sequence[str]
) -> None:
    config = {key: value for key, value in stored["config"].items() if key not in PRIVATE}
    config["model"] = trusted.keep(config["model"], out)
    pins = config.get("pins", {})
    config["pins"] = {key: pin for key, pin in pins.items() if not key.startswith("reward")}
    config["evaluation"] = config["evaluation"] | {"weights": None}
    config["trainer"] = {"precision": stored["config"]["trainer"]["precision"]}
    index = {"format_version": FORMAT_VERSION, "step": stored["step"], "signature": stored["signature"]}
    index |= {"config": config, "results": [result.model_dump() for result in results]}
    places.hide(index, depth)
    save_tensors(out / EXPORT_WEIGHTS, stored["ema"])
    size = sum(value.numel() for value in stored["ema"].values())
    write_text(out / "README.md", model_card(index, size, results, notes))
    write_json(out / EXPORT_INDEX, index)  # last: it is what makes the folder an export


def _write_merged(adapter: Any, config: Config, out: Path, depth: int) -> str:
    """The base with the adapter added to its weights, in the base's own layout. Returns its digest."""
    base, (stored, _) = bases.open_base(config)[0].model, read_stored(*bases.source(config))
    adapter.merge_into(base.network)
    name = quoted(Path(str(config.base)).name)
    note = f"This is {name}, with a `{config.task}` run merged into its weights.\n"
    notes = [note, *tuning_notes(config)]
    if stored is None:
        _write_pipeline(Pipeline(str(config.base)), base.network, out, notes)
    else:
        stored["config"]["evaluation"] |= config.evaluation.model_dump(mode="json", include=SOLVING)
        stored["ema"] = {name: base.state_dict()[name] for name in stored["ema"]}
        _write(stored, out, depth, [], notes)
    return base_digest(base)


def _write_pipeline(pipeline: Pipeline, network: Any, out: Path, notes: list[str]) -> None:
    """The pipeline's components with this network. Logs, checkpoints and the like stay behind."""
    index = pipeline.config(pipeline.folder / "model_index.json")
    place = pipeline.place("transformer" if "transformer" in index else "unet")
    folders = {pipeline.folder / key for key in index} & set(pipeline.folder.iterdir())
    for folder in {pipeline.folder, *folders}:
        (copy := out / folder.relative_to(pipeline.folder)).mkdir(parents=True, exist_ok=True)
        for file in filter(Path.is_file, folder.glob("[!.]*")):
            if file.name.endswith(("config.json", "model_index.json")):
                settings = pipeline.config(file).items()  # libraries record where they loaded it from
                write_json(copy / file.name, {k: v for k, v in settings if k not in ORIGINS})
            elif folder not in (pipeline.folder, place) or file.name.startswith("LICENSE"):
                shutil.copyfile(file, copy / file.name)
    network.register_to_config(_name_or_path="")
    network.to(memory_format=torch.contiguous_format).save_pretrained(
        out / place.relative_to(pipeline.folder)
    )
    if any(index.get("safety_checker", ())) and not (out / "safety_checker").exists():  # it is not downloaded
        absent = {"safety_checker": [None, None], "requires_safety_checker": False}
        write_json(out / "model_index.json", pipeline.config(out / "model_index.json") | absent)
        notes.append(
            "It lacks the base's safety checker: pass that to `from_pretrained` as `safety_checker`.\n"
        )
    write_text(
        out / "README.md", "\n".join(["---\nlibrary_name: diffusers\ntags: [diffusion]\n---\n", *notes])
    )
