"""Full fine-tuning, written as an adapter so that the base stays at hand."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from scoresteer.adapters.adapter import Adapter, Call, Gain, require_network
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError
from scoresteer.settings.adaptation import Method

RATE = 0.1  # so that a learning rate which suits a LoRA suits whole matrices too


class Full(Adapter):
    """W <- W + strength RATE dW for every weight of the base's network, with dW zero at first."""

    def __init__(self, base: Denoiser) -> None:
        super().__init__(base, Method(fade=None))  # it cannot fade, because weights cannot differ by sample
        weights = dict(require_network(base).network.named_parameters())
        self.names = list(weights)
        self.changes = nn.ParameterList(torch.zeros_like(weight) for weight in weights.values())

    def attach(self, network: nn.Module) -> None:
        if self.names != [name for name, _ in network.named_parameters()]:
            raise UserError("A fully fine-tuned model takes no LoRA as it is. Export it with --merge first.")
        for k, name in enumerate(self.names):
            path, _, leaf = name.rpartition(".")
            parametrize.register_parametrization(network.get_submodule(path), leaf, _Changed(self, k))

    def prepare(self, u: Tensor, given: dict[str, Tensor], gain: Gain) -> Call:
        return Call(gain)

    def changed(self, k: int, weight: Tensor) -> Tensor:
        """Return the network's k-th weight as the call in progress sees it."""
        if self.call is None:
            return weight
        return weight.add(self.changes[k], alpha=RATE * float(self.call.gain))

    @torch.no_grad()
    def merge_into(self, network: nn.Module) -> None:
        """Add the changes to the weights of a network like the base's."""
        for name, change in zip(self.names, self.changes, strict=True):
            network.get_parameter(name).add_(change, alpha=RATE)


class _Changed(nn.Module):
    """The parametrisation of the k-th weight."""

    def __init__(self, adapter: Full, k: int) -> None:
        super().__init__()
        self.changed = adapter.changed  # the adapter itself would become a submodule
        self.k = k

    def forward(self, weight: Tensor) -> Tensor:
        return self.changed(self.k, weight)
