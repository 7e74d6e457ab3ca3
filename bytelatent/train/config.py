"""The sections that steer the loop and its callbacks."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from bytelatent.core.schema import Section


class LoggingConfig(Section):
    freq: PositiveInt = 10
    """Steps between rows of metrics.jsonl. The first and the last step are always logged."""


class StopConfig(Section):
    every_steps: PositiveInt | None = None
    """Save and exit at each multiple of this. The schedule still follows steps."""
    after_minutes: PositiveFloat | None = None
    """Save and exit after training this long."""


class ProfilingConfig(Section):
    run: bool = False
    """Write a memory record and a trace for each rank into profiling/."""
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
