"""Tries a registered optimizer on a small matrix, before a run spends anything on it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bytelatent.core.built_ins import OPTIMIZERS
from bytelatent.core.errors import UserError
from bytelatent.core.registry import check_options
from bytelatent.core.roles import Role
from bytelatent.optim.config import OptimConfig
from bytelatent.optim.groups import TrainedParameter
from bytelatent.optim.torch_optimizers import updater_for
from bytelatent.optim.updater import Step, Updater, UpdaterSetup

logger = logging.getLogger(__name__)

_ROWS, _COLUMNS, _STEPS = 8, 6, 4
_WHOLE = "Set needs_whole_matrices = True in its class."


def check_optimizer(
    name: str, config: OptimConfig, device: torch.device, ranks: int, is_split: bool
) -> None:
    """`is_split` says whether the run's `ranks` hold shards of any parameter."""
    optimizer = OPTIMIZERS.find(name, "optim.name")
    if not (isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer)):
        raise UserError(f"The optimizer {name} is not a subclass of torch.optim.Optimizer.")
    options = config.options if name == config.name else {}
    standard: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    check_options(optimizer, "optim.options, with lr and weight_decay,", [], **standard, **options)

    trial = _Trial(
        name, UpdaterSetup(config.model_copy(update={"lr": 0.01}), device, False, False, seed=0)
    )
    try:
        whole, state = trial.train(slice(None))
        resumed, _ = trial.train(slice(None), resumes_after=_STEPS // 2)
    except UserError:
        raise
    except Exception as error:  # A user's own code can raise anything.
        raise UserError(
            f"The optimizer {name} fails on a small matrix and a vector: {error!r}. If it is only "
            "for matrices, set only_hidden_matrices = True in its class, and AdamW takes the rest."
        ) from error
    if not torch.allclose(resumed, whole, equal_nan=True):
        logger.warning(
            "The optimizer %s will not resume exactly: it remembers more than self.state, its "
            "groups and the numbers among its attributes. Keep that in self.state.",
            name,
        )
    groups = [{"params": [nn.Parameter(whole)], **standard}]
    _check_group_options(name, config, optimizer(groups, **standard, **options))
    if ranks > 1:
        _check_is_local(trial, whole)
    if is_split and not getattr(optimizer, "needs_whole_matrices", False):
        _check_is_elementwise(trial, whole, state)


def _check_group_options(name: str, config: OptimConfig, optimizer: torch.optim.Optimizer) -> None:
    for group in config.groups:
        if (group.optimizer or config.name) != name:
            continue
        for key in sorted(group.options.keys() - optimizer.defaults.keys()):
            logger.warning(
                "optim.groups: the option %s may do nothing, since the defaults of %s are %s.",
                *(key, name, ", ".join(optimizer.defaults)),
            )


def _check_is_local(trial: "_Trial", whole: Tensor) -> None:
    """Each rank's optimizer has only some of the tensors, and its own random numbers."""
    trials = {
        "draws random numbers": replace(trial, setup=replace(trial.setup, seed=1)),
        "updates one tensor by what it sees of others": replace(trial, has_second=False),
    }
    for fault, other in trials.items():
        if not _is_close(other.train(slice(None))[0], whole):
            logger.warning(
                "The optimizer %s %s, so this run's result depends on its layout.",
                *(trial.name, fault),
            )


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, rtol=1e-4, atol=1e-6, equal_nan=True)


def _check_is_elementwise(trial: "_Trial", whole: Tensor, state: Mapping[str, Tensor]) -> None:
    name = trial.name
    for key, tensor in state.items():
        is_its_own = key.startswith("matrix.") and not key.endswith(".structure")
        if is_its_own and tensor.numel() > 1 and tensor.shape != whole.shape:
            raise UserError(
                f"The optimizer {name} keeps {key.rpartition('.')[2]} in another shape than its "
                f"parameter's, and this run gives each rank only a shard of that. {_WHOLE}"
            )
    half, _ = trial.train(slice(_ROWS // 2))
    if not _is_close(half, whole[: _ROWS // 2]):
        logger.warning(
            "The optimizer %s updates a shard otherwise than the whole matrix, so this run's "
            "result depends on its layout. %s",
            *(name, _WHOLE),
        )


@dataclass(frozen=True)
class _InMemory:
    """Stands in for a checkpoint."""

    tensors: Mapping[str, Tensor]

    def shape_of(self, name: str) -> Sequence[int]:
        return self.tensors[name].shape

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            tensor.copy_(self.tensors[name])


@dataclass(frozen=True)
class _Trial:
    name: str
    setup: UpdaterSetup
    has_second: bool = True
    """A vector beside the matrix, or another matrix for an optimizer that takes only those."""

    @torch.no_grad()
    def train(
        self, rows: slice, resumes_after: int | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Trains these rows of a random matrix. Returns how they moved, and the last state."""
        generator = torch.Generator().manual_seed(0)

        def random() -> Tensor:
            # Rows of unlike sizes make any norm over the whole matrix differ from a shard's.
            sizes = torch.arange(1, _ROWS + 1)[:, None]
            values = sizes * torch.randn(_ROWS, _COLUMNS, generator=generator)
            return values[rows].to(self.setup.device)

        start = 0.01 * random()
        matrix, second = nn.Parameter(start.clone()), nn.Parameter(self._second_of(start))
        updater = self._updater(matrix, second)
        for number in range(_STEPS):
            if number == resumes_after:
                stored = _InMemory(updater.tensors())
                updater = self._updater(matrix, second)
                updater.restore(stored)
            matrix.grad = random()
            second.grad = self._second_of(matrix.grad)
            updater.update(Step(number, 0.01, torch.zeros(()), clipping_divisor=None))
        return matrix - start, updater.tensors()

    def _second_of(self, matrix: Tensor) -> Tensor:
        optimizer = OPTIMIZERS.find(self.name, "optim.name")
        rows = matrix[:2] if getattr(optimizer, "only_hidden_matrices", False) else matrix[0]
        return 5 * rows

    def _updater(self, matrix: Tensor, second: Tensor) -> Updater:
        tensors = {"matrix": matrix, "second": second} if self.has_second else {"matrix": matrix}
        parameters = {
            key: TrainedParameter(tensor, Role("other"), self.name, 1.0, 0.1, {}, width_ratio=1.0)
            for key, tensor in tensors.items()
        }
        return updater_for(self.name, parameters, self.setup)
