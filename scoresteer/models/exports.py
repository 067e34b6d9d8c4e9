"""Writing the folder of an export."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from scoresteer import trusted
from scoresteer.errors import UserError
from scoresteer.files import write_json, write_text
from scoresteer.models import places
from scoresteer.models.card import model_card
from scoresteer.models.stored import EXPORT_INDEX, EXPORT_WEIGHTS, Stored
from scoresteer.networks.weights import save_tensors
from scoresteer.records.run import FORMAT_VERSION
from scoresteer.settings.config import Config

# They describe the owner's machines and code, and loading needs none of them.
PRIVATE = {"data", "reward", "slurm", "wandb", "nightly", "checkpoint", "trainer", "objective", "task_digest"}


@dataclass(frozen=True)
class Export:
    """A folder that `export` or `save` wrote. It stands for its path wherever a model is named."""

    path: Path
    step: int

    def __fspath__(self) -> str:
        return str(self.path)


@contextmanager
def new_folder(out: Path) -> Iterator[None]:
    """Refuse a folder that holds files, and after a failure leave nothing there to stop a second try."""
    if out.is_file() or any(out.glob("*")):
        raise UserError(f"{out} already holds files. Choose a new or empty folder.")
    try:
        yield
    except BaseException:
        for path in out.glob("*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        raise


def write_export(stored: Stored, out: Path, notes: Sequence[str] = (), depth: int = 1) -> None:
    """Write the model's first EMA, what rebuilds it, its results, and a model card with these `notes`.

    `depth` is 1 for an export by itself, 2 for the base that one holds, and so on.
    """
    found = places.hidden(_shareable(stored.config, out), stored.signature, depth)
    config = found.config
    public = config.model_dump(mode="json", exclude=PRIVATE)
    public["trainer"] = {"precision": config.trainer.precision}
    if config.reward and trusted.is_code(config.task):  # that it has one tells what the objective trained
        public["reward"] = "private"
    index = {
        "format_version": FORMAT_VERSION,
        "step": stored.step,
        "signature": found.signature.model_dump(mode="json"),
        "config": public,
        "results": [result.model_dump() for result in stored.results],
        "places": found.tags,
    }
    save_tensors(out / EXPORT_WEIGHTS, stored.weights)
    write_text(out / "README.md", model_card(replace(stored, config=config), found.hidden_names(), notes))
    write_json(out / EXPORT_INDEX, index)  # last: it is what makes the folder an export


def _shareable(config: Config, out: Path) -> Config:
    """Return the config without the owner's paths, and copy the code of its network to `out`."""
    if network := config.model.network:
        trusted.keep(network, config.model.digest, trusted.NETWORK, out)
        config = config.with_value("model.network", trusted.without_path(network, trusted.NETWORK))
    if trusted.is_code(config.task):
        config = config.with_value("task", trusted.without_path(config.task, trusted.OBJECTIVE))
    pins = {key: pin for key, pin in config.pins.items() if not key.startswith("reward")}
    return config.with_value("pins", pins).with_value("evaluation.weights", None)
