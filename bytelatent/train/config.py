"""The sections that steer the loop and its callbacks."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from bytelatent.core.schema import Section


class WandbConfig(Section):
    project: str = "bytelatent"
    """The project that the run belongs to."""
    entity: str | None = None
    """Its team. Unset, your default."""
    name: str | None = None
    """Unset, that of the run's folder."""
    group: str | None = None
    """Gathers runs, such as those of a sweep."""
    tags: list[str] = []
    """Labels to filter by."""
    mode: Literal["online", "offline"] | None = None
    """offline only writes into the run folder, for `wandb sync`. Unset, as WANDB_MODE says."""


class LoggingConfig(Section):
    freq: PositiveInt = 10
    """Steps between rows of metrics.jsonl. The first and the last step are always logged."""
    position_freq: PositiveInt = 100
    """Steps between records of the data's position. apps.data reads on from the one before."""
    tensorboard: bool = False
    """Copy metrics and evaluations into tensorboard/ in the run folder."""
    wandb: WandbConfig | None = None
    """Copy them to Weights & Biases. Setting any of its keys turns it on."""

    def is_due(self, step: int) -> bool:
        return step % self.freq == 0 or step == 1


class StopConfig(Section):
    every_steps: PositiveInt | None = None
    """Save and exit at each multiple of this. The schedule still follows steps."""
    after_minutes: PositiveFloat | None = None
    """Save and exit after training this long."""


class ProfilingConfig(Section):
    run: bool = False
    """Write a memory record and a trace into profiling/, with a summary of where the time goes."""
    ranks: list[NonNegativeInt] | None = None
    """The ranks that do. Unset, all."""
    mem_warmup: NonNegativeInt = 100
    """Steps before the memory record starts."""
    mem_steps: NonNegativeInt = 2
    """Steps in the memory record."""
    profile_warmup: NonNegativeInt = 102
    """Steps before the trace starts."""
    profile_steps: NonNegativeInt = 2
    """Steps in the trace."""


class ResumeConfig(Section):
    accept_changes: bool = False
    """Go on with changes to what is learned, and note them in changes.jsonl."""
