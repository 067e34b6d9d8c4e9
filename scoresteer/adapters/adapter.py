"""What the four kinds of adapter share."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from scoresteer.diffusion.conditions import per_sample
from scoresteer.diffusion.denoiser import Denoiser, NetworkDenoiser
from scoresteer.errors import UserError
from scoresteer.networks.pretrained.latent import StableDiffusion
from scoresteer.settings.adaptation import Method

FADE = 8.0
Gain = Tensor | float  # (B,), or one number on the host, perhaps as a tensor
Module = TypeVar("Module", bound=nn.Module)


def require_network(base: Any) -> NetworkDenoiser:
    if not isinstance(base, NetworkDenoiser):
        raise UserError(
            f"The base must be a plain diffusion model, and this is of the kind {type(base).__name__}. "
            "Train each adapter on the plain model, and stack them with --adapter."
        )
    return base


def sharing(module: Module) -> Module:
    """A copy that can be rewired without touching the original, and that shares its parameters."""
    return copy.deepcopy(module, {id(p): p for p in module.parameters()})


def scaled(value: Tensor, gain: Gain) -> Tensor:
    if isinstance(gain, Tensor):
        return value * per_sample(gain, value).to(value.dtype)
    return value if gain == 1 else value * gain


def add_to_tokens(h: Tensor, branch: Callable[..., Tensor], *args: Any) -> Tensor:
    """h + branch(tokens, *args), for a hidden state that is tokens (B, N, C) or a map (B, C, H, W)."""
    change = branch(h, *args) if h.ndim == 3 else branch(h.flatten(2).mT, *args).mT.view_as(h)
    return h + change.to(h.dtype)


class Call(dict[str, Any]):
    """What an adapter's hooks need to know of the call in progress. Empty while the adapter is off."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)()


class Adapter(nn.Module):
    """New weights for the frozen `base`, which act through hooks on a copy of its network.

    `strength` scales the effect: 0 is the base, 1 as trained. `conditions` are the fields that the adapter
    itself reads: among them labels of its `classes`, and vectors of `vector` numbers.

    An error e in predicted noise moves the clean estimate by e sigma / alpha, which is 157 e where DDPM
    starts. So above the level `fade` the strength falls as alpha / sigma, which holds that move constant.
    """

    def __init__(
        self, base: Denoiser, settings: Method, classes: Sequence[str] = (), vector: int = 0
    ) -> None:
        super().__init__()
        # Stock diffusers cannot fade, and Stable Diffusion's levels end at 15.
        steep = require_network(base).prediction in ("noise", "score") and not isinstance(
            base, StableDiffusion
        )
        self.fade = (FADE if steep else None) if settings.fade == "auto" else settings.fade
        self.settings = settings
        self.strength, self.call = 1.0, Call()
        self.classes, self.vector = list(classes), vector
        self.conditions: tuple[str, ...] = ("label",) * bool(classes) + ("vector",) * bool(vector)

    def attach(self, network: nn.Module) -> None:
        """Hook into the network."""
        raise NotImplementedError

    def prepare(self, u: Tensor, given: dict[str, Tensor], gain: Gain) -> Call:
        """The `call` at noise fractions u (B,), `given` those of the adapter's conditions that are there."""
        raise NotImplementedError

    def check(self, given: dict[str, Tensor]) -> None:
        """Refuse conditions of the wrong shape."""
        if "vector" in given and (found := given["vector"][0].numel()) != self.vector:
            raise UserError(f"This model's vector has {self.vector} numbers, but the one given has {found}.")

    def gain(self, level: Tensor, strength: float) -> Gain:
        strength *= self.strength
        if self.fade is None or strength == 0:
            return strength
        return strength * (self.fade / level).clamp(max=1)  # a float would recompile blocks at each level

    def weights(self) -> list[nn.Parameter]:
        return list(self.parameters())


class ImageAdapter(Adapter):
    """An adapter whose one condition is made from a picture. Pixels are (B, C, H, W) in [-1, 1]."""

    picture_shape: tuple[int, int, int]
    from_data = False  # whether the condition must come with the data, because it cannot be derived

    def derive(self, pixels: Tensor, draw: Tensor | None = None) -> Tensor:
        """The condition that a real image gives. `draw` (B, 4) is uniform, for what is random in training."""
        raise NotImplementedError

    def convert(self, pixels: Tensor) -> Tensor:
        """The condition for a picture that was made to be one."""
        raise NotImplementedError

    def adherence(self, samples: Tensor, condition: Tensor, real: Tensor) -> dict[str, Tensor]:
        """A (B,) figure of how well the samples follow the condition that belongs to the `real` images."""
        raise NotImplementedError
