"""A network of the user's own, and samples that are not images."""

import inspect

from torch import Tensor, nn

from scoresteer import trusted
from scoresteer.errors import UserError
from scoresteer.settings.model import Architecture, Signature


def own_network(architecture: Architecture, signature: Signature) -> nn.Module:
    """`model.network`, given `model.arguments` and those of shape, label, vector and text that it names."""
    make = trusted.load(str(architecture.network), architecture.digest)
    parameters = inspect.signature(make)
    sizes = {"shape": signature.shape, "label": 0, "vector": 0, "text": 0} | signature.sizes()
    arguments = {name: size for name, size in sizes.items() if name in parameters.parameters}
    try:
        parameters.bind(**arguments | architecture.arguments)
    except TypeError as error:
        raise UserError(f"model.arguments do not fit {architecture.network}{parameters}: {error}.") from None
    if not isinstance(network := make(**arguments | architecture.arguments), nn.Module):
        raise UserError(f"{architecture.network} gave a {type(network).__name__}. It must make an nn.Module.")
    return network


def in_data_units(x: Tensor, signature: Signature) -> Tensor:
    """Undo the standardising of arrays: center + spread x, along the first axis of each sample."""
    center, spread = x.new_tensor([signature.center, signature.spread]).view(2, -1, *[1] * (x.ndim - 2))
    return center + spread * x


def makes_arrays(model: nn.Module) -> bool:
    """Whether this is, or guides, a model that was trained on arrays of numbers and not on images."""
    return any(getattr(getattr(part, "signature", None), "center", ()) for part in model.modules())
