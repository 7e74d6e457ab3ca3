"""How runs differ, and which is the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.reporting.charts import colour
from bytelatent.reporting.groups import Group, by_config, name_of
from bytelatent.reporting.record import Record
from bytelatent.system.display import abridged
from bytelatent.system.run_folder import RunFolder

# The first that most runs have decides. Bits per byte compare across tokenizers.
_MEASURES = ("validation/reward", "validation/bits_per_byte", "validation/loss", "reward", "loss")
# Words in the names of our objectives' terms, of our other metrics and of lm-eval's.
_LOWER_IS_BETTER = {
    *("loss", "nll", "denoising", "encoder", "preference", "policy", "value", "kl", "clipped"),
    *("norm", "memory", "max", "dropped", "overflow", "skipped", "rollbacks"),
    *("perplexity", "bits", "bpb", "ter", "wer", "brier"),
}
_MOST_IN_COLOUR = 8


def is_lower_better(metric: str) -> bool:
    return not _LOWER_IS_BETTER.isdisjoint(metric.rpartition("/")[2].split("_"))


@dataclass(frozen=True)
class Comparison:
    records: Sequence[Record]
    asked: str | None = None
    """A name in the records' `figures`."""
    baseline_name: str | None = None
    steps: range | None = None
    """The only ones that are drawn."""

    def __post_init__(self) -> None:
        known = {name for record in self.records for name in record.figures} if self.asked else ()
        if self.asked and self.asked not in known:
            advice = did_you_mean(self.asked, known) or f" They have: {', '.join(sorted(known))}."
            raise UserError(f"No run has the metric {self.asked}.{advice}")
        if self.baseline_name:
            _ = self.baseline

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
        own = {record.keys.get("metric") for record in self.records if record.keys}
        [agreed] = own if len(own) == 1 else [None]
        is_known = any(agreed in record.figures for record in self._rivals)
        return self.asked or (str(agreed) if is_known else next(usual, "loss"))

    @property
    def lower_is_better(self) -> bool:
        rows = (
            record.evals[self.metric][0] for record in self.records if self.metric in record.evals
        )
        return is_lower_better(next((row["metric"] for row in rows), self.metric))

    @cached_property
    def ranking(self) -> list[Record]:
        scored = (record for record in self._rivals if self.metric in record.figures)
        return sorted(
            scored, key=lambda r: r.figures[self.metric], reverse=not self.lower_is_better
        )

    @cached_property
    def groups(self) -> list[Group]:
        """In the order of their first runs."""
        ranked = {record.folder for record in self.ranking}
        return [
            Group(name_of(runs), runs, [r for r in runs if r.folder in ranked], self.metric)
            for runs in by_config(self.records)
        ]

    @cached_property
    def ranked_groups(self) -> list[Group]:
        """The best first, and those without a figure last."""
        sign = 1 if self.lower_is_better else -1
        return sorted(self.groups, key=lambda g: sign * g.figure.value if g.figure else math.inf)

    @cached_property
    def baseline(self) -> Group:
        if (name := self.baseline_name) is None:
            return next((group for group in self.groups if group.figure), self.groups[0])
        path = RunFolder.at(name).path.resolve()
        for group in self.groups:
            names = {group.name, *(record.name for record in group.records)}
            is_at_path = any(record.folder.path.resolve() == path for record in group.records)
            if is_at_path or any(name in (each, each.rpartition("/")[2]) for each in names):
                return group
        known = [group.name for group in self.groups]
        advice = did_you_mean(name, known) or f" There are: {abridged(known)}."
        raise UserError(f"baseline={name} is none of these runs.{advice}")

    @cached_property
    def colours(self) -> dict[Group, str]:
        """Of the baseline and the best. No eye tells more apart, so the others are grey."""
        chosen = list(dict.fromkeys([self.baseline, *self.ranked_groups]))[:_MOST_IN_COLOUR]
        in_order = (group for group in self.groups if group in chosen)
        return {group: colour(number) for number, group in enumerate(in_order)}

    @property
    def source_note(self) -> str | None:
        """Where validation's mean is not over the same sources as in a run's own report."""
        owned = {frozenset(own) for record in self.records if (own := record.validation_sources)}
        if len(owned) < 2 or self.metric.rpartition("/")[0] not in (
            "validation",
            "average/validation",
        ):
            return None
        if common := frozenset.intersection(*owned):
            return f"It is taken over the sources that all runs have: {', '.join(sorted(common))}."
        return (
            "These runs share no validation source, so their figures do not compare. "
            "Score them on one with apps.eval."
        )
