"""Adapters in the layouts of diffusers and peft."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from scoresteer.adapters.adapter import Adapter
from scoresteer.adapters.controlnet import ControlNet
from scoresteer.adapters.ip_adapter import IPAdapter
from scoresteer.adapters.lora import LoRA, adaptable
from scoresteer.adapters.peft_config import PeftConfig
from scoresteer.errors import UserError, require, suggest
from scoresteer.files import atomic
from scoresteer.networks.pretrained.latent import StableDiffusion
from scoresteer.networks.pretrained.pipeline import UNetDenoiser

DIFFUSERS_LORA, PEFT_LORA = "pytorch_lora_weights.safetensors", "adapter_model.safetensors"
IP_ADAPTER = "ip_adapter.safetensors"
# The network's prefix, the layer, and the part, under the names of diffusers (old and new), peft and kohya.
KEY = re.compile(
    r"(?:base_model\.model\.|unet\.|transformer\.|lora_unet_)?(?P<layer>.+?)"
    r"(?:[._]lora[._](?P<part>A|B|down|up)\.weight|\.alpha)"
)
IN_PIPELINE = "peft.PeftModel.from_pretrained(pipeline.unet, THIS_FOLDER)  # it changes the U-Net in place"
FADING = """
levels = (1 / pipeline.scheduler.alphas_cumprod - 1).sqrt()

def fade(unet, args):
    strength = min(1.0, {:g} / levels[int(args[1])].item())
    diffusers.utils.set_weights_and_activate_adapters(unet, ["default"], [strength])

pipeline.unet.register_forward_pre_hook(fade)"""


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with atomic(path) as file:
        file.write(safetensors.torch.save({k: v.detach().contiguous() for k, v in tensors.items()}))


def write_stock(adapter: Adapter, base: Any, out: Path) -> str | None:
    """Write the files of diffusers or peft, if either has a layout. Returns the code that loads them."""
    stable = isinstance(base, StableDiffusion)
    if isinstance(adapter, LoRA):
        prefix, name = ("unet", DIFFUSERS_LORA) if stable else ("base_model.model", PEFT_LORA)
        matrices = adapter.matrices().items()
        save_tensors(
            out / name,
            {
                f"{prefix}.{n}.lora_{x}.weight": m
                for n, pair in matrices
                for x, m in zip("AB", pair, strict=True)
            },
        )
        if stable:
            return "pipeline.load_lora_weights(THIS_FOLDER)"
        config = adapter.config()
        config.lora_alpha = config.r
        config.save_pretrained(out)
        if isinstance(base, UNetDenoiser):
            return IN_PIPELINE + (FADING.format(adapter.fade) if adapter.fade else "")
        return "network = peft.PeftModel.from_pretrained(network, THIS_FOLDER)"
    if stable and isinstance(adapter, ControlNet):
        adapter.encoder.stock.to(memory_format=torch.contiguous_format).save_pretrained(out)
        return "controlnet = diffusers.ControlNetModel.from_pretrained(THIS_FOLDER)"
    if stable and isinstance(adapter, IPAdapter):
        state = adapter.state_dict()
        tensors = {
            f"image_proj.{key}": value for key, value in state.items() if not key.startswith("layers.")
        }
        for k, layer in enumerate(adapter.layers):  # diffusers counts the self-attention layers too
            tensors |= {f"ip_adapter.{2 * k + 1}.{key}": value for key, value in layer.state_dict().items()}
        save_tensors(out / IP_ADAPTER, tensors)
        return f'pipeline.load_ip_adapter(THIS_FOLDER, "", "{IP_ADAPTER}", image_encoder_folder=None)'
    return None


def read_lora(base: Any, name: str | Path) -> LoRA:
    """Return someone else's LoRA for this base, from a safetensors file, or a folder or hub id with one."""
    path = _lora_file(str(name))
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key).float() for key in file.keys()}  # noqa: SIM118 (no dict)
            settings = _settings(path, file.metadata() or {}, tensors)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read the LoRA {path}: {error}. Only safetensors files load.") from error

    config = PeftConfig(settings, path)
    known = adaptable(base.network)
    layers = _by_layer(tensors, known, path)
    updates = {layer: config.update(layer, parts, known[layer].weight) for layer, parts in layers.items()}
    rank = max(len(a) for a, _ in updates.values())
    lora = LoRA(base, layers=list(layers), rank=rank, fade=None).requires_grad_(False)
    for layer, (a, b) in updates.items():
        down, up = (factor.weight.requires_grad_(False).zero_() for factor in lora.factors[layer])
        own = len(a)  # a lower rank is padded with zeros
        down[:own] = a.reshape(down[:own].shape)
        up[:, :own] = b.reshape(up[:, :own].shape)
    return lora


def _settings(path: Path, metadata: dict[str, str], keys: Iterable[str]) -> dict[str, object]:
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
    path = Path(name).expanduser()
    if not path.exists():
        try:
            hub = require("huggingface_hub", "pretrained")
            path = Path(hub.snapshot_download(name, allow_patterns=["*.safetensors", "adapter_config.json"]))
        except (OSError, ValueError) as error:
            raise UserError(f"The adapter {name} is no file or folder, and not on the hub.") from error
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    files = [file for file in files if file.name in (DIFFUSERS_LORA, PEFT_LORA)] or files
    if len(files) != 1:
        raise UserError(f"{name} holds {len(files)} safetensors files. Give the path of one LoRA's file.")
    return files[0]


def _by_layer(tensors: dict[str, Tensor], known: dict[str, Any], path: Path) -> dict[str, dict[str, Tensor]]:
    """Each layer's `A`, `B` and perhaps `alpha`. Nothing in the file is passed over."""
    names = {name.replace(".", "_"): name for name in known}
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        if key.startswith(("text_encoder", "lora_te")):
            raise UserError(f"{path} also adapts the text encoder. Fuse it into the pipeline with diffusers.")
        if not (match := KEY.fullmatch(key)):
            raise UserError(f"{path} is not a plain LoRA: it holds {key}.")
        flat = match["layer"].replace(".processor", "").replace(".", "_")
        if (layer := names.get(flat) or names.get(f"{flat}_0")) is None:
            hint = suggest(match["layer"], known)
            raise UserError(f"{path} was made for another base: this one has no {match['layer']!r}. {hint}")
        layers[layer][{"down": "A", "up": "B", None: "alpha"}.get(match["part"], match["part"])] = value
    for layer, parts in layers.items():
        a, b = (parts[x].flatten(1).shape if x in parts and parts[x].ndim > 1 else (0, 0) for x in "AB")
        if (b[0], a[1]) != known[layer].weight.flatten(1).shape or a[0] != b[1]:
            raise UserError(f"{path} was made for another base: its matrices do not fit {layer}.")
    if not layers:
        raise UserError(f"{path} is empty. Give a LoRA's file.")
    return layers
