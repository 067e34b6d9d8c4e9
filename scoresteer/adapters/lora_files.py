"""Reading other people's LoRAs, in the layouts of diffusers, peft and kohya."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors
from torch import Tensor

from scoresteer.adapters.adapter import require_network
from scoresteer.adapters.lora import Adaptable, LoRA, adaptable
from scoresteer.adapters.peft_config import PeftConfig
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError, require, suggest
from scoresteer.networks.conventions import DIFFUSERS_LORA, PEFT_LORA

# The network's prefix, the layer, and the part, under the names of diffusers (old and new), peft and kohya.
KEY = re.compile(
    r"(?:base_model\.model\.|unet\.|transformer\.|lora_unet_)?(?P<layer>.+?)"
    r"(?:[._]lora[._](?P<part>A|B|down|up)\.weight|\.alpha)"
)
PARTS = {"A": "A", "down": "A", "B": "B", "up": "B", None: "alpha"}


def read_lora(base: Denoiser, name: str | Path) -> LoRA:
    """Return someone else's LoRA for this base, from a safetensors file, or a folder or hub id with one."""
    path = _lora_file(str(name))
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key).float() for key in file.keys()}  # noqa: SIM118 (no dict)
            settings = _settings(path, file.metadata() or {}, tensors)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read the LoRA {path}: {error}. Only safetensors files load.") from error

    config = PeftConfig(settings, path)
    known = adaptable(require_network(base).network)
    layers = _by_layer(tensors, known, path)
    updates = {layer: config.update(layer, parts, known[layer].weight) for layer, parts in layers.items()}
    rank = max(len(a) for a, _ in updates.values())
    lora = LoRA(base, layers=list(layers), rank=rank, fade=None).requires_grad_(False)
    for layer, (a, b) in updates.items():
        down, up = (factor.weight.requires_grad_(False).zero_() for factor in lora.factors[layer])
        own_rank = len(a)  # a lower rank is padded with zeros
        down[:own_rank] = a.reshape(down[:own_rank].shape)
        up[:, :own_rank] = b.reshape(up[:, :own_rank].shape)
    return lora


def _settings(path: Path, metadata: Mapping[str, str], keys: Iterable[str]) -> dict[str, object]:
    """Return the LoRA's peft settings: from the file that peft puts beside it, or from diffusers' header."""
    beside = path.with_name("adapter_config.json")
    in_peft_layout = any(key.startswith("base_model.model.") for key in keys)
    if path.name == PEFT_LORA or (in_peft_layout and beside.exists()):
        stored = json.loads(beside.read_bytes())
    else:
        stored = json.loads(metadata.get("lora_adapter_metadata", "{}"))
    if not isinstance(stored, dict):
        raise ValueError("its settings are not a JSON object")
    # A pipeline's header puts the network's name before each key, and a single model's does not.
    return {
        key.rpartition(".")[2]: value for key, value in stored.items() if not key.startswith("text_encoder")
    }


def _lora_file(name: str) -> Path:
    """Return the one safetensors file that the name stands for. In a folder, the stock file names win."""
    path = Path(name).expanduser()
    if not path.exists():
        try:
            hub = require("huggingface_hub", "pretrained")
            path = Path(hub.snapshot_download(name, allow_patterns=["*.safetensors", "adapter_config.json"]))
        except (OSError, ValueError) as error:
            raise UserError(f"The adapter {name} is no file or folder, and not on the hub.") from error
    if not path.is_dir():
        return path
    files = sorted(path.glob("*.safetensors"))
    stock = [file for file in files if file.name in (DIFFUSERS_LORA, PEFT_LORA)]
    if stock:
        files = stock
    if len(files) != 1:
        raise UserError(f"{name} holds {len(files)} safetensors files. Give the path of one LoRA's file.")
    return files[0]


def _by_layer(
    tensors: Mapping[str, Tensor], known: Mapping[str, Adaptable], path: Path
) -> dict[str, dict[str, Tensor]]:
    """Return each layer's `A`, `B` and perhaps `alpha`. Any other tensor in the file is refused."""
    names = {name.replace(".", "_"): name for name in known}  # kohya's layout has no dots
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        if key.startswith(("text_encoder", "lora_te")):
            raise UserError(f"{path} also adapts the text encoder. Fuse it into the pipeline with diffusers.")
        match = KEY.fullmatch(key)
        if match is None:
            raise UserError(f"{path} is not a plain LoRA: it holds {key}.")
        flat = match["layer"].replace(".processor", "").replace(".", "_")
        if flat not in names:
            flat += "_0"  # diffusers' old layout calls `to_out.0` just `to_out`
        if flat not in names:
            hint = suggest(match["layer"], known)
            raise UserError(f"{path} was made for another base: this one has no {match['layer']!r}. {hint}")
        layers[names[flat]][PARTS[match["part"]]] = value
    for layer, parts in layers.items():
        if not _fit(parts.get("A"), parts.get("B"), known[layer].weight):
            raise UserError(f"{path} was made for another base: its matrices do not fit {layer}.")
    if not layers:
        raise UserError(f"{path} is empty. Give a LoRA's file.")
    return layers


def _fit(a: Tensor | None, b: Tensor | None, weight: Tensor) -> bool:
    """Return whether B A exists and has the weight's shape, with convolutions flattened to matrices."""
    if a is None or b is None or a.ndim < 2 or b.ndim < 2:
        return False
    rank, inputs = a.flatten(1).shape
    outputs, rank_of_b = b.flatten(1).shape
    return rank == rank_of_b and (outputs, inputs) == weight.flatten(1).shape
