"""The memory that a device has, and that a computation takes."""

import math

import torch


def device_memory(device: torch.device) -> float:
    """Return the bytes of a GPU. The host's memory sets no limit, since a job cannot know its share."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf
