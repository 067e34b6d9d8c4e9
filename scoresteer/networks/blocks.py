"""The repeated parts of a network, which are compiled, checkpointed, sharded and read one by one."""

from torch import nn


def named_blocks(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Return the outermost members of the module's ModuleLists, by their dotted names."""
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            found[prefix + name] = child
        else:
            found |= named_blocks(child, f"{prefix}{name}.")
    return found


def kind_of(block: nn.Module) -> str:
    """Return a description that blocks share if they have one class and weights of the same shapes."""
    shapes = [tuple(weight.shape) for weight in block.parameters()]
    return f"{type(block).__name__}{shapes}"
