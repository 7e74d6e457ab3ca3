"""How runs differ, and which is the best."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.reporting.record import Record
from bytelatent.reporting.scaling import ScalingLaw, fit_scaling_law

# The first that most runs have decides. Bits per byte compare across tokenizers.
_MEASURES = ("validation/reward", "validation/bits_per_byte", "validation/loss", "reward", "loss")
# Words in the names of our objectives' terms, of our other metrics and of lm-eval's.
_LOWER_IS_BETTER = {
    *("loss", "nll", "denoising", "encoder", "preference", "policy", "value", "kl", "clipped"),
    *("norm", "memory", "max", "dropped", "overflow", "skipped", "rollbacks"),
    *("perplexity", "bits", "bpb", "ter", "wer", "brier"),
}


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
        counts = {name: sum(name in each.figures for each in self._rivals) for name in _MEASURES}
        usual = (name for name, count in counts.items() if 2 * count > len(self._rivals))
        return self.asked or next(usual, "loss")

    @property
    def lower_is_better(self) -> bool:
        rows = (
            record.evals[self.metric][0] for record in self.records if self.metric in record.evals
        )
        name = next((row["metric"] for row in rows), self.metric.rpartition("/")[2])
        return not _LOWER_IS_BETTER.isdisjoint(name.split("_"))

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
