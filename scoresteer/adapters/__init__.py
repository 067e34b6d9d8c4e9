"""Small trainable modules for a frozen denoiser, one file each. `Adapted` puts them on it."""

from scoresteer.adapters.adapted import Adapted
from scoresteer.adapters.adapter import Adapter
from scoresteer.adapters.controlnet import ControlNet
from scoresteer.adapters.full import Full
from scoresteer.adapters.ip_adapter import IPAdapter
from scoresteer.adapters.lora import LoRA
from scoresteer.adapters.lora_files import read_lora
from scoresteer.adapters.residual import Residual

__all__ = ["Adapted", "Adapter", "ControlNet", "Full", "IPAdapter", "LoRA", "Residual", "read_lora"]
