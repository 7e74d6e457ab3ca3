"""How runs differ, and which is the best."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.reporting.record import Record
from bytelatent.reporting.scaling import ScalingLaw, fit_scaling_law

# The first that every run has decides. Bits per byte compare across tokenizers.
_MEASURES = ("validation/reward", "validation/bits_per_byte", "validation/loss", "reward", "loss")
_LOWER_IS_BETTER = "loss|nll|perplexity|bits_per|denoising|encoder|memory"


@dataclass(frozen=True)
class Comparison:
    records: Sequence[Record]
    asked: str | None = None
    """A name in the records' `figures`."""

    def __post_init__(self) -> None:
        known = {name for record in self.records for name in record.figures} if self.asked else ()
        if self.asked and self.asked not in known:
            advice = did_you_mean(self.asked, known) or f" They have: {', '.join(sorted(known))}."
            raise UserError(f"No run has the metric {self.asked}.{advice}")

    @cached_property
    def differing_keys(self) -> list[str]:
        configs = [record.keys for record in self.records if record.keys]
        keys = dict.fromkeys(key for config in configs for key in config)
        return [
            key
            for key in keys
            if key not in ("name", "dump_dir")
            and len({repr(config.get(key)) for config in configs}) > 1
        ]

    @cached_property
    def _rivals(self) -> list[Record]:
        """A run that is under way or has failed does not compete with finished ones."""
        started = [record for record in self.records if record.figures]
        return [record for record in started if record.state == "finished"] or started

    @cached_property
    def metric(self) -> str:
        everyones = [name for name in _MEASURES if all(name in r.figures for r in self._rivals)]
        return self.asked or next(iter(everyones), "loss")

    @property
    def lower_is_better(self) -> bool:
        return bool(re.search(_LOWER_IS_BETTER, self.metric.rpartition("/")[2]))

    @cached_property
    def ranking(self) -> list[Record]:
        scored = (record for record in self._rivals if self.metric in record.figures)
        return sorted(
            scored, key=lambda r: r.figures[self.metric], reverse=not self.lower_is_better
        )

    @cached_property
    def by_scale(self) -> dict[tuple[int, int], float]:
        """The best figure for each number of parameters and of tokens."""
        return {
            (record.parameters, record.last["tokens"]): record.figures[self.metric]
            for record in reversed(self.ranking)
            if record.parameters and record.metrics
        }

    @cached_property
    def scaling_law(self) -> ScalingLaw | None:
        return fit_scaling_law(self.by_scale) if self.lower_is_better else None
