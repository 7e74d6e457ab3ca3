"""What each parameter is for. Optimizers, sharding and the count of FLOPs go by it."""

from typing import Literal, NamedTuple

from torch import nn


class Role(NamedTuple):
    """A module states those of its own parameters in a dictionary `roles`, by their names."""

    kind: Literal["embedding", "hidden", "readout", "other", "vector"]
    """
    embedding: a table whose rows are looked up.
    hidden: a matrix between the embedding and the head, whose two sides grow with the width.
    readout: a matrix that reads the width into a size of its own, as a head or a router does.
    other: a tensor that does not read the width, such as a convolution's filters.
    vector: a gain or a bias.
    """
    is_stack: bool = False
    """Its first dimension lists experts, each of which has a matrix."""

    @property
    def reads_width(self) -> bool:
        return self.kind in ("hidden", "readout")


VECTOR = Role("vector")


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    """By the parameters' names. One whose module states no role for it is a vector."""
    roles = {}
    for path, module in model.named_modules():
        stated = getattr(module, "roles", {})
        for name, _ in module.named_parameters(recurse=False):
            roles[f"{path}.{name}".removeprefix(".")] = stated.get(name, VECTOR)
    return roles
