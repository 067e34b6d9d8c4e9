"""Where adapters fit into each backbone. Parts go by class name, so that diffusers stays optional."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from scoresteer.errors import UserError, suggest

# Repeated blocks, and the width of their hidden state. U-Nets come first: theirs may hold transformer blocks.
BLOCKS: dict[str, Callable[[Any], int]] = {
    "ResidualBlock": lambda block: block.conv_out.out_channels,
    "ResnetBlock2D": lambda block: block.out_channels,
    "TransformerBlock": lambda block: block.down.out_features,
    "BasicTransformerBlock": lambda block: block.dim,
}
# The linear layers that carry the time and the condition into each block.
MODULATIONS = ("modulation", "time_emb_proj", "norm1.linear")


def kind_of(module: nn.Module) -> str:
    """The name of its class in scoresteer or diffusers. A user's own `UNet` is of no known kind."""
    known = (
        kind for kind in type(module).__mro__ if kind.__module__.startswith(("scoresteer.", "diffusers."))
    )
    return next((kind.__name__.removeprefix("Fused") for kind in known), "")


def blocks(network: nn.Module) -> dict[str, int]:
    """The name and width of each block."""
    for kind, width in BLOCKS.items():
        if found := {n: width(m) for n, m in network.named_modules() if kind_of(m) == kind}:
            return found
    raise UserError(f"{type(network).__name__} has no blocks of a known kind ({', '.join(BLOCKS)}).")


def coarse(network: nn.Module, names: Iterable[str], bare: int = 1) -> list[str]:
    """The names outside a U-Net's `bare` finest levels, where adapters cost the most and learn mostly colour.

    With nothing to train in the first levels, the backward pass stops before them.
    """
    for down, up in (("down", "up"), ("down_blocks", "up_blocks")):
        if isinstance(levels := getattr(network, up, None), nn.ModuleList):
            finest = range(min(bare, max(1, len(levels) - 1)))
            starts = tuple(
                start for k in finest for start in (f"{down}.{k}.", f"{up}.{len(levels) - 1 - k}.")
            )
            return [name for name in names if not name.startswith(starts)]
    return list(names)


def matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The dotted names that end in one of the patterns."""
    return [n for n in names if any(fnmatchcase(f".{n}", f"*.{pattern}") for pattern in patterns)]


def targeted(names: Iterable[str], patterns: Sequence[str], key: str) -> list[str]:
    """`matching`, where each pattern must match. peft lets one that is misspelt pass."""
    names = list(names)
    for pattern in patterns:
        if not matching(names, [pattern]):
            ends = dict.fromkeys(".".join(name.split(".")[-pattern.count(".") - 1 :]) for name in names)
            raise UserError(f"{key}: {pattern!r} matches nothing in the base. {suggest(pattern, ends)}")
    return matching(names, patterns)


def pixel_shape(base: Any) -> tuple[int, int, int]:
    """(C, H, W) of the base's samples once they are decoded."""
    if (autoencoder := getattr(base, "autoencoder", None)) is None:
        return base.shape
    factor = 2**10 // autoencoder.latent_shape((2**10, 2**10))[1]
    return 3, base.shape[1] * factor, base.shape[2] * factor
