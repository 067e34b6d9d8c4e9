"""Where a pretrained model's files lie, and which revision of a Hugging Face repository is meant."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from scoresteer import cache
from scoresteer.errors import require
from scoresteer.networks.weights import short_hash

# The weights that the libraries load, whole or in shards. Variants and other files beside them do not count.
LOADED = re.compile(r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors")

# Encoders load on first use, wherever that is, so the revisions that a run pins are held for the process.
_revisions: dict[str, str] = {}


class Address(NamedTuple):
    """The arguments by which the hub's clients find a model."""

    root: str  # a folder or a repository
    subfolder: str
    revision: str | None


def hold(revisions: Iterable[str]) -> None:
    """From now on, load each repository of these `owner/name@commit` at that commit."""
    for revision in revisions:
        repository, _, commit = revision.rpartition("@")
        _revisions[repository] = commit


def held() -> list[str]:
    """Return the revisions that are being held, as `hold` takes them."""
    return [f"{repository}@{commit}" for repository, commit in _revisions.items()]


def _is_path(name: str) -> bool:
    return Path(name).is_absolute() or Path(name).is_dir()


def address(name: str) -> Address:
    """Return the address of a folder, of `owner/name`, or of `owner/name/subfolder`."""
    if _is_path(name):
        return Address(name, "", None)
    parts = name.split("/")
    repository = "/".join(parts[:2])
    return Address(repository, "/".join(parts[2:]), _revisions.get(repository))


def local_folder(name: str) -> Path | None:
    """Return the folder that holds the model's files, or None if it has not been downloaded."""
    if _is_path(name):
        return Path(name) if Path(name).is_dir() else None
    root, subfolder, revision = address(name)
    hub = require("huggingface_hub", "pretrained")
    for file in ("config.json", "model_index.json"):
        try:
            found = hub.try_to_load_from_cache(root, str(Path(subfolder, file)), revision=revision)
        except ValueError:  # it is no hub id
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None


def revision_of(name: str) -> str | None:
    """Return `owner/name@commit` of a downloaded hub model, and None for a folder."""
    folder = local_folder(name)
    if folder is None or Path(name).is_dir():
        return None
    root, subfolder, _ = address(name)
    commit = folder.parts[-1 - len(Path(subfolder).parts)]  # the cache has snapshots/COMMIT/SUBFOLDER
    return f"{root}@{commit}"


def files_digest(name: str) -> str | None:
    """Return a hash of the model's weight files and latent scaling, or None if they are not here."""
    folder = local_folder(name)
    if folder is None:
        return None
    weights = [path for path in sorted(folder.iterdir()) if LOADED.fullmatch(path.name)]
    if not weights:
        return None
    config = json.loads((folder / "config.json").read_bytes())
    described = [config.get("scaling_factor"), config.get("shift_factor"), *map(file_digest, weights)]
    return short_hash(*described)


def file_digest(path: Path) -> str:
    """Return the file's SHA-256. It is cached for as long as the file keeps its size and its times."""

    def compute() -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return cache.remembered("digests", cache.file_state(path.resolve()), compute).hex()
