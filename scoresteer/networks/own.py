"""A network of the user's own, and samples that are not images."""

import inspect

from torch import Tensor, nn

from scoresteer.errors import UserError
from scoresteer.networks.imports import load_trusted
from scoresteer.settings.model import Architecture, Signature


def own_network(architecture: Architecture, signature: Signature) -> nn.Module:
    """Build `model.network` from `model.arguments`, and any of shape, label, vector and text it takes."""
    build = load_trusted(str(architecture.network), architecture.digest)
    call = inspect.signature(build)
    sizes = {"shape": signature.shape, "label": 0, "vector": 0, "text": 0} | signature.sizes()
    arguments = {name: size for name, size in sizes.items() if name in call.parameters}
    arguments |= architecture.arguments
    try:
        call.bind(**arguments)
    except TypeError as error:
        raise UserError(f"model.arguments do not fit {architecture.network}{call}: {error}.") from None
    network = build(**arguments)
    if not isinstance(network, nn.Module):
        raise UserError(f"{architecture.network} gave a {type(network).__name__}. It must make an nn.Module.")
    return network


def in_data_units(x: Tensor, signature: Signature) -> Tensor:
    """Undo the standardising of arrays: center + spread x, along the first axis of each sample."""
    shape = [-1] + [1] * (x.ndim - 2)
    center = x.new_tensor(signature.center).view(shape)
    spread = x.new_tensor(signature.spread).view(shape)
    return center + spread * x


def makes_arrays(model: nn.Module) -> bool:
    """Return whether this is, or guides, a model that was trained on arrays of numbers and not on images."""
    signatures = (getattr(part, "signature", None) for part in model.modules())
    return any(isinstance(signature, Signature) and signature.center for signature in signatures)
