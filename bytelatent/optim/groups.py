"""Parameter groups: which optimizer updates each parameter, and with which rate and decay."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from bytelatent.core.built_ins import OPTIMIZERS
from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.core.roles import Role
from bytelatent.core.shards import local_shard
from bytelatent.optim.config import GroupConfig, OptimConfig

logger = logging.getLogger(__name__)

_NO_GROUP = GroupConfig(match="*")


@dataclass(frozen=True)
class TrainedParameter:
    """A parameter, with the settings of its group."""

    tensor: Tensor
    role: Role
    optimizer: str
    lr_ratio: float
    """Multiplies the schedule's rate."""
    weight_decay: float
    options: Mapping[str, Any]
    width_ratio: float
    """muP's base width over the model's, if this parameter reads the width, and otherwise 1."""

    @property
    def has_gradient(self) -> bool:
        return self.tensor.grad is not None

    @property
    def local_gradient(self) -> Tensor:
        assert self.tensor.grad is not None
        return local_shard(self.tensor.grad)

    @property
    def adam_lr_ratio(self) -> float:
        """Under muP, Adam's rate falls with the width (https://arxiv.org/abs/2203.03466)."""
        return self.lr_ratio * self.width_ratio

    @property
    def adam_weight_decay(self) -> float:
        """Optimizers multiply the decay by the rate, so this undoes muP's share of that."""
        return self.weight_decay / self.width_ratio


def assign_groups(
    model: nn.Module, roles: Mapping[str, Role], config: OptimConfig, width_ratio: float
) -> dict[str, TrainedParameter]:
    """Of the parameters that learn, by their names."""
    trained = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        role, group = roles[name], _group_of(name, config.groups)
        of_role = getattr(config.roles, role.kind)
        weight_decay = of_role.weight_decay if group.weight_decay is None else group.weight_decay
        if weight_decay is None:
            decays = config.decay_vectors or role.kind != "vector"
            weight_decay = config.weight_decay if decays else 0.0
        trained[name] = TrainedParameter(
            parameter,
            role,
            optimizer=_optimizer_for(role, group, config),
            lr_ratio=of_role.lr_ratio * group.lr_ratio,
            weight_decay=weight_decay,
            options=group.options,
            width_ratio=width_ratio if role.reads_width else 1.0,
        )
    return trained


def freeze_groups(model: nn.Module, groups: Sequence[GroupConfig]) -> None:
    """Takes the whole model, before it is split among ranks, and checks the patterns against it."""
    names = [name for name, _ in model.named_parameters()]
    for group in groups:
        matched = [name for name in names if fnmatchcase(name, group.match)]
        if not matched:
            raise UserError(
                f"optim.groups: {group.match} matches no parameter."
                f"{did_you_mean(group.match, names)} A pattern covers a whole name, such as "
                f"{names[len(names) // 2]}, and * stands for any text."
            )
        if all(_group_of(name, groups) is not group for name in matched):
            logger.warning("optim.groups: earlier groups take all that %s matches.", group.match)
    for name, parameter in model.named_parameters():
        if _group_of(name, groups).frozen:
            parameter.requires_grad_(False)
    if groups and not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("optim.groups freezes every parameter. Leave some to be trained.")


def _group_of(name: str, groups: Sequence[GroupConfig]) -> GroupConfig:
    return next((group for group in groups if fnmatchcase(name, group.match)), _NO_GROUP)


def _optimizer_for(role: Role, group: GroupConfig, config: OptimConfig) -> str:
    name = group.optimizer or config.optimizers_by_role.get(role.kind, config.name)
    optimizer = OPTIMIZERS.find(name, "optim.name")
    if getattr(optimizer, "only_hidden_matrices", False) and role.kind != "hidden":
        return "adamw"
    return name
