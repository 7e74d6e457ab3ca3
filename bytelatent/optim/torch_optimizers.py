"""Runs an ordinary `torch.optim.Optimizer` under any layout.

It is handed plain tensors: this rank's shards, or whole matrices if it says that it needs them.
"""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bytelatent.core.built_ins import OPTIMIZERS
from bytelatent.core.protocols import StoredTensors
from bytelatent.core.randomness import seeded
from bytelatent.core.seeds import derive_seed
from bytelatent.core.shards import local_shard, region_of
from bytelatent.optim import torch_state
from bytelatent.optim.groups import TrainedParameter
from bytelatent.optim.updater import Step, Updater, UpdaterSetup, clip
from bytelatent.optim.whole_matrices import Matrix, WholeMatrices


def updater_for(
    name: str, parameters: Mapping[str, TrainedParameter], setup: UpdaterSetup
) -> Updater:
    if getattr(OPTIMIZERS.find(name, "optim.name"), "needs_whole_matrices", False):
        return OnWholeMatrices(name, parameters, setup)
    return OnShards(name, parameters, setup)


class _TorchUpdater(Updater):
    def __init__(
        self, name: str, parameters: Mapping[str, TrainedParameter], setup: UpdaterSetup
    ) -> None:
        super().__init__(parameters, setup)
        # A later run in this process may register another class under the name.
        self._class = OPTIMIZERS.find(name, "optim.name")
        self._options = setup.config.options if name == setup.config.name else {}
        self._handed: dict[str, tuple[nn.Parameter, TrainedParameter]] = {}
        """The tensors that the optimizer is handed, each with the parameter that it stands for."""
        self._optimizer: _Running | None = None
        self._restored: dict[str, Any] = {}

    def update(self, step: Step) -> None:
        clip(self.parameters.values(), step)
        # Such an optimizer cannot skip an update on the device, so the host waits to learn of it.
        if step.is_refused:
            return
        self._hand_over()
        if self._handed:
            # It is built this late since its constructor may read the weights.
            if self._optimizer is None:
                self._optimizer = _Running(self._build(), self._handed, self.setup.config.lr)
                self._optimizer.load(self._restored)
                self._restored = {}
            # Ranks with copies of the same shards must draw the same numbers, and so must a resume.
            regions = [region_of(parameter.tensor) for parameter in self.parameters.values()]
            seed = derive_seed(self.setup.seed, "optimizer", step.number, str(regions))
            with seeded(seed, self.setup.device):
                self._optimizer.step(step.lr, step.decay_ratio)
        self._take_back()
        for tensor, _ in self._handed.values():
            tensor.grad = None

    def tensors(self) -> dict[str, Tensor]:
        states = self._optimizer.states() if self._optimizer else self._restored
        tensors: dict[str, Tensor] = {}
        for key, like in self._sharded_like().items():
            tensors |= torch_state.pack(key, states.get(key), like)
        return tensors

    def restore(self, stored: StoredTensors) -> None:
        self._optimizer = None
        self._restored = torch_state.unpack(stored, self._sharded_like())

    def _build(self) -> torch.optim.Optimizer:
        config = self.setup.config
        groups: dict[str, dict[str, Any]] = {}
        for tensor, parameter in self._handed.values():
            settings = {
                "lr": config.lr * parameter.adam_lr_ratio,
                "weight_decay": parameter.adam_weight_decay,
                **parameter.options,
            }
            group = groups.setdefault(repr(settings), {"params": [], **settings})
            group["params"].append(tensor)
        return self._class(
            list(groups.values()), lr=config.lr, weight_decay=config.weight_decay, **self._options
        )

    @abstractmethod
    def _hand_over(self) -> None:
        """Gives the handed tensors their weights and gradients."""

    @abstractmethod
    def _take_back(self) -> None:
        """Brings their new weights into the model."""

    @abstractmethod
    def _sharded_like(self) -> dict[str, Tensor]:
        """For each handed tensor, one that is sharded as its state is to be stored."""


class OnShards(_TorchUpdater):
    """Right for an optimizer that treats each number of a tensor by itself."""

    def __init__(
        self, name: str, parameters: Mapping[str, TrainedParameter], setup: UpdaterSetup
    ) -> None:
        super().__init__(name, parameters, setup)
        for key, parameter in parameters.items():
            if (shard := local_shard(parameter.tensor)).numel():
                self._handed[key] = nn.Parameter(shard.detach()), parameter

    def _hand_over(self) -> None:
        for tensor, parameter in self._handed.values():
            tensor.data = local_shard(parameter.tensor).detach()  # FSDP may have moved the shard.
            tensor.grad = parameter.local_gradient.float() if parameter.has_gradient else None

    def _take_back(self) -> None:
        for tensor, parameter in self._handed.values():
            shard = local_shard(parameter.tensor)
            if tensor.data_ptr() != shard.data_ptr():  # as after `p.data = p.data - update`
                shard.copy_(tensor)

    def _sharded_like(self) -> dict[str, Tensor]:
        return {key: parameter.tensor for key, (_, parameter) in self._handed.items()}


class OnWholeMatrices(_TorchUpdater):
    """Each tensor, and each expert's matrix, is updated by one rank, which also keeps its state."""

    def __init__(
        self, name: str, parameters: Mapping[str, TrainedParameter], setup: UpdaterSetup
    ) -> None:
        super().__init__(name, parameters, setup)
        self._matrices = WholeMatrices(parameters, setup.is_distributed, setup.device)
        for matrices in self._matrices.rounds:
            for matrix in self._matrices.owned(matrices):
                shape = matrix.shape if matrix.first_in_stack is None else matrix.shape[1:]
                for key in _keys_of(matrix):
                    tensor = nn.Parameter(torch.empty(shape, device=setup.device))
                    self._handed[key] = tensor, parameters[matrix.name]

    def _hand_over(self) -> None:
        for matrices in self._matrices.rounds:
            weights, gradients = {}, {}
            for matrix in self._matrices.held(matrices):
                parameter = self.parameters[matrix.name]
                weights[matrix.name] = local_shard(parameter.tensor).detach()
                if parameter.has_gradient:
                    gradients[matrix.name] = parameter.local_gradient.float()
                else:
                    gradients[matrix.name] = torch.zeros_like(weights[matrix.name])
            for matrix, weight, gradient in zip(
                self._matrices.owned(matrices),
                self._matrices.gather(matrices, weights, torch.float32),
                self._matrices.gather(matrices, gradients, torch.float32),
                strict=True,
            ):
                if matrix.first_in_stack is None:
                    weight, gradient = weight[None], gradient[None]
                for number, key in enumerate(_keys_of(matrix)):
                    tensor, _ = self._handed[key]
                    tensor.data, tensor.grad = weight[number], gradient[number]

    def _take_back(self) -> None:
        for matrices in self._matrices.rounds:
            wholes = []
            for matrix in self._matrices.owned(matrices):
                tensors = [self._handed[key][0].data for key in _keys_of(matrix)]
                wholes.append(tensors[0] if matrix.first_in_stack is None else torch.stack(tensors))
            for name, part in self._matrices.scatter(matrices, wholes, torch.float32).items():
                local_shard(self.parameters[name].tensor).copy_(part)

    def _sharded_like(self) -> dict[str, Tensor]:
        return {key: tensor for key, (tensor, _) in self._handed.items()}


def _keys_of(matrix: Matrix) -> list[str]:
    if matrix.first_in_stack is None:
        return [matrix.name]
    numbers = range(matrix.first_in_stack, matrix.first_in_stack + matrix.shape[0])
    return [f"{matrix.name}.{number}" for number in numbers]


class _Running:
    """A torch optimizer, and the whole of what it remembers from one step to the next."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        handed: Mapping[str, tuple[nn.Parameter, TrainedParameter]],
        peak_lr: float,
    ) -> None:
        self._optimizer = optimizer
        self._keys: dict[Tensor, str] = {tensor: key for key, (tensor, _) in handed.items()}
        # Its constructor may have given a group another rate than ours.
        self._lr_ratios = [
            group["lr"] / peak_lr if peak_lr else 0.0 for group in optimizer.param_groups
        ]
        # Only what it goes on to change is stored, so that a resume may have other options.
        self._first_groups = [_copy_of_settings(each) for each in optimizer.param_groups]
        self._first_attributes = _copy_of_settings(self._attributes())

    def step(self, lr: float, decay_ratio: float = 1.0) -> None:
        groups = self._optimizer.param_groups
        for group, ratio in zip(groups, self._lr_ratios, strict=True):
            group["lr"] = lr * ratio
        # The schedule's decay holds for this step alone, or it would be stored as state.
        decays = [(group, group["weight_decay"]) for group in groups if decay_ratio != 1]
        for group, decay in decays:
            group["weight_decay"] = decay * decay_ratio
        self._optimizer.step()
        for group, decay in decays:
            group["weight_decay"] = decay

    def states(self) -> dict[str, Any]:
        """By the handed tensors' keys. Each has all that its optimizer and its group share, since
        on another layout it may be the only one that a rank reads."""
        state = self._optimizer.state
        shared = {key: value for key, value in state.items() if isinstance(key, str)}
        attributes = _changed(self._attributes(), self._first_attributes)
        return {
            self._keys[tensor]: {
                "state": state.get(tensor, {}),
                "group": _changed(group, first),
                "shared": shared,
                "attributes": attributes,
            }
            for tensor, group, first in self._members()
        }

    def load(self, restored: Mapping[str, Any]) -> None:
        for tensor, group, _ in self._members():
            if saved := restored.get(self._keys[tensor]):
                self._optimizer.state[tensor] = saved["state"]
                self._optimizer.state.update(saved["shared"])
                group.update(saved["group"])
                vars(self._optimizer).update(saved["attributes"])

    def _members(self) -> Iterator[tuple[Tensor, dict[str, Any], dict[str, Any]]]:
        for group, first in zip(self._optimizer.param_groups, self._first_groups, strict=True):
            for tensor in group["params"]:
                yield tensor, group, first

    def _attributes(self) -> dict[str, Any]:
        """Research code often counts its steps in one."""
        attributes = vars(self._optimizer).items()
        return {name: value for name, value in attributes if isinstance(value, int | float)}


def _copy_of_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copy.copy(value) for key, value in settings.items() if key != "params"}


def _changed(settings: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if key not in ("params", "lr")
        and (isinstance(value, Tensor) or key not in first or value != first[key])
    }
