"""The one training loop."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from bytelatent.checkpoint.tensors import CheckpointTensors
from bytelatent.core.batch import Batch
from bytelatent.core.errors import UserError
from bytelatent.core.protocols import BatchSource, Executor, Objective
from bytelatent.core.shards import whole
from bytelatent.optim.optimizer import Optimizer
from bytelatent.parallel.device import peak_memory_bytes
from bytelatent.parallel.world import World
from bytelatent.system import signals
from bytelatent.system.files import Row
from bytelatent.train.watchdog import Watchdog

_OWN_COLUMNS = ("step", "tokens", "flops", "tokens_per_second", "mfu", "memory_gib")


class Callback:
    """Watches a run, on every rank. It must not alter gradients."""

    def on_start(self, loop: "Loop") -> None:
        """Before this process's first step. `loop.step` counts those that came before."""

    def before_step(self, loop: "Loop") -> None: ...

    def after_step(self, loop: "Loop") -> None:
        """`loop.metrics()` is this step's row, and the clipped gradients are still in place."""

    def saved_tensors(self) -> Mapping[str, Tensor]:
        """State for checkpoints to hold, if the config lists this callback.

        Make it in `on_start`. A resume then writes the saved values into it.
        """
        return {}

    def on_end(self, loop: "Loop") -> None:
        """After the last step or a planned stop, but not after an error or a signal."""

    def close(self) -> None:
        """Always, and last."""


class _Interval(NamedTuple):
    """The steps since the last row of metrics, over which the speed is measured."""

    start_time: float
    start_tokens: int


@dataclass
class Loop:
    """Makes updates: takes batches, has the executor form their gradients, and steps."""

    model: nn.Module
    source: BatchSource
    objective: Objective
    executor: Executor
    optimizer: Optimizer
    world: World
    watchdog: Watchdog
    steps: int
    flops_per_token: float
    peak_flops: float
    """Peak FLOP/s of all ranks' devices together; the denominator of MFU."""
    is_saved: Callable[[str], bool] = lambda parameter: True
    callbacks: Sequence[Callback] = ()
    own_callbacks: Mapping[str, Callback] = field(default_factory=dict)
    """Those among them that the config lists, by name."""
    has_started: bool = False
    go_back: Callable[["Loop"], bool] | None = None
    """May undo steps after an update, before any callback sees it. Says whether it did."""
    rehearse: Callable[[Sequence[Batch]], None] | None = None
    """Is given the first update's batches beforehand. Any gradients that it leaves are dropped."""
    step: int = 0
    """Updates done."""
    tokens: int = 0
    stop_requested: bool = False
    """Any rank may set it. All then stop after this step, or from `after_step`, the next."""
    is_stopping: bool = False
    _batches: Sequence[Batch] = ()
    _step_metrics: Mapping[str, Tensor | float] = field(default_factory=dict)
    _logged: dict[str, Tensor | float] = field(default_factory=dict)
    _row: Row | None = None
    _interval: _Interval | None = None

    @property
    def is_over(self) -> bool:
        return self.is_stopping or self.step >= self.steps

    @property
    def holds_batches(self) -> bool:
        """Of a step that was interrupted. A source that works on its batches may hold them."""
        return bool(self._batches) or getattr(self.source, "holds_batches", False)

    def data_state(self) -> dict[str, Any]:
        """Collective. What all ranks together have consumed."""
        shares = self.world.gather_over_data(self.source.state())
        return {key: value for share in shares for key, value in share.items()}

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds."""
        groups = {
            "model": self._saved_weights(),
            "optimizer": self.optimizer.tensors(),
            "callbacks": self.callback_tensors(),
        }
        return {
            f"{group}.{name}": groups[group][name] for group in groups for name in groups[group]
        }

    def restore(self, stored: CheckpointTensors) -> None:
        stored.under("model").fill(self._saved_weights())
        self.optimizer.restore(stored.under("optimizer"))
        if self.has_started:
            self.restore_callbacks(stored)

    def callback_tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": tensor
            for name, callback in self.own_callbacks.items()
            for key, tensor in callback.saved_tensors().items()
        }

    def restore_callbacks(self, stored: CheckpointTensors) -> None:
        """One that the run did not have when it saved keeps its first state."""
        saved = stored.under("callbacks")
        saved.fill({name: each for name, each in self.callback_tensors().items() if name in saved})

    def _saved_weights(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.model.state_dict().items() if self.is_saved(name)}

    def log(self, **values: Tensor | float) -> None:
        """Adds numbers to this step's row. For a sharded tensor, all ranks must call it."""
        for name, value in values.items():
            if name in self._step_metrics or name in _OWN_COLUMNS:
                raise UserError(f"loop.log: the row has a {name} already. Choose another name.")
            if isinstance(value, Tensor):
                if value.numel() != 1:
                    raise UserError(f"loop.log: {name} has {value.numel()} numbers. Log one.")
                value = whole(value.detach()).clone()
            self._logged[name] = value

    def update(self) -> None:
        self._logged = {}
        with self.watchdog.watching():
            for callback in self.callbacks:
                callback.before_step(self)
            self._train_on_next_batches()
            while self.go_back and self.go_back(self):
                self._interval = None
                self._train_on_next_batches()
            wishes = {"stop": self.stop_requested or bool(signals.received)}
            self.is_stopping = self.world.sum_numbers(wishes)["stop"] > 0
            for callback in self.callbacks:
                callback.after_step(self)

    def _train_on_next_batches(self) -> None:
        if self._interval is None:
            self._interval = _Interval(time.perf_counter(), self.tokens)
        with self.world.together():
            # An interrupted step leaves its own for the next try.
            self._batches = self._batches or self.source.next_update()
            batches = [self.objective.prepare(each) for each in self._batches]
        counts, statistics, tokens = self._global_counts(batches)
        if self.rehearse:
            self.rehearse(self._batches)
            self.rehearse = None
        self.optimizer.zero_grad()
        terms = self.world.sum_tensors(self.executor.accumulate_gradients(batches, counts))
        with signals.postponing_interrupt():  # Half an update could not be tried again.
            update_metrics = self.optimizer.update(self.step)
            self.step += 1
            self.tokens += tokens
            self._batches = ()
            self._step_metrics = {**terms, **update_metrics, **statistics}
            self._row = None

    def _global_counts(
        self, batches: Sequence[Batch]
    ) -> tuple[dict[str, float], dict[str, float], int]:
        """Sums counts, statistics and tokens over the data ranks."""
        counts: Counter[str] = Counter()
        for batch in batches:
            counts.update(self.objective.counts(batch))
        statistics = self.source.statistics()
        tokens = sum(batch.tokens.numel() for batch in batches)
        totals = self.world.sum_over_data({**counts, **statistics, "_tokens": tokens})
        return (
            {name: totals[name] for name in counts},
            {name: totals[name] for name in statistics},
            int(totals["_tokens"]),
        )

    def metrics(self) -> Row:
        """The last step's row. Asking waits for the device, which an unlogged step never does."""
        if self._row is None:
            self._row = self._measure()
        return self._row | {name: float(value) for name, value in self._logged.items()}

    def _measure(self) -> Row:
        if not self._step_metrics or self._interval is None:
            raise UserError("There are no metrics before this trainer's first step.")
        step_metrics = {name: float(value) for name, value in self._step_metrics.items()}
        # Reading those has waited for the device, so the clock now covers all of its work.
        elapsed = time.perf_counter() - self._interval.start_time
        tokens_per_second = (self.tokens - self._interval.start_tokens) / elapsed
        self._interval = None
        return {
            "step": self.step,
            **step_metrics,
            "tokens": self.tokens,
            "flops": self.tokens * self.flops_per_token,
            "tokens_per_second": tokens_per_second,
            "mfu": tokens_per_second * self.flops_per_token / self.peak_flops,
            "memory_gib": peak_memory_bytes(self.world.device) / 2**30,
        }
