"""The outcomes of the steps so far, as a page for people."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scripts.gpu.turns import FAILED, FINISHED, TIMED_OUT, Outcome

NOT_MEASURED, NOT_CHECKED = "not measured", "not checked"
_CONTENDERS = {
    "bf16": "bytelatent, bf16",
    "torchtitan": "torchtitan, bf16",
    "float8": "bytelatent, float8",
}


class Comparison(NamedTuple):
    title: str
    losses: Sequence[float] | None
    expected: Sequence[float] | None
    tolerance: float

    @property
    def gap(self) -> float | None:
        """The largest over the steps that both have made. A NaN is infinitely far off."""
        if not (self.losses and self.expected):
            return None
        gaps = [abs(a - b) for a, b in zip(self.losses, self.expected, strict=False)]
        return math.inf if any(map(math.isnan, gaps)) else max(gaps)

    @property
    def has_failed(self) -> bool:
        return self.gap is not None and self.gap > self.tolerance


@dataclass
class Report:
    emulated: bool
    overrides: Sequence[str]
    gpus: int = 0
    """Those that `large_lm` trains on."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        """A missed target is a result, and no failure."""
        statuses = {outcome.status for outcome in self.outcomes.values()}
        differs = any(comparison.has_failed for comparison in self._comparisons())
        return differs or bool(statuses & {FAILED, TIMED_OUT})

    def page(self) -> str:
        sections = [self._machine(), self._speeds(), self._losses(), self._tests(), self._steps()]
        return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"

    def _found(self, step: str) -> Mapping[str, Any]:
        return self.outcomes[step].findings if step in self.outcomes else {}

    def _machine(self) -> Iterator[str]:
        if self.emulated:
            yield "A rehearsal on an emulated GPU: no speed is measured, and no value is checked."
        if machine := self._found("machine"):
            yield "{gpus} x {gpu}; {cores} cores; Python {python}; torch {torch}.".format(**machine)
            if machine["lacking"]:
                yield f"This machine lacks: {', '.join(machine['lacking'])}."

    def _speeds(self) -> Iterator[str]:
        title = " ".join(["large_lm", *self.overrides, f"on {self.gpus} GPU(s)"])
        yield f"| {title} | tokens/s a GPU | range | of torchtitan's | peak GiB |"
        yield "| --- | --- | --- | --- | --- |"
        peers = self._found("torchtitan").get("speeds")
        for step, contender in _CONTENDERS.items():
            found = self._found(step)
            median, spread, ratio = NOT_MEASURED, "", ""
            if speeds := found.get("speeds"):
                median = f"{statistics.median(speeds):,.0f}"
                spread = f"{min(speeds):,.0f}-{max(speeds):,.0f}"
            if speeds and peers:
                ratio = f"{statistics.median(speeds) / statistics.median(peers):.3f}x"
            peak = f"{found['peak_bytes'] / 2**30:.1f}" if found else ""
            yield f"| {contender} | {median} | {spread} | {ratio} | {peak} |"

    def _comparisons(self) -> list[Comparison]:
        large = {step: self._found(step).get("losses") for step in _CONTENDERS}
        on_gpu = self._found("gpu_losses").get("losses", {})
        on_cpu = self._found("cpu_losses").get("losses", {}).get("fp32")
        return [
            Comparison("large_lm: torchtitan's and ours", large["torchtitan"], large["bf16"], 0.1),
            Comparison("large_lm: float8 and bf16", large["float8"], large["bf16"], 0.1),
            Comparison("Small: fp32 and the CPU's", on_gpu.get("fp32"), on_cpu, 1e-3),
            Comparison("Small: compiled bf16 and the CPU's", on_gpu.get("bf16"), on_cpu, 0.05),
        ]

    def _losses(self) -> Iterator[str]:
        yield "| Losses | largest gap | allowed | |"
        yield "| --- | --- | --- | --- |"
        for each in self._comparisons():
            gap, verdict = "", NOT_CHECKED
            if each.gap is not None:
                gap, verdict = f"{each.gap:.2g}", "DIFFER" if each.has_failed else "agree"
            yield f"| {each.title} | {gap} | {each.tolerance} | {verdict} |"

    def _tests(self) -> Iterator[str]:
        if tests := self._found("tests").get("tests"):
            counts = Counter(tests.values())
            yield f"Tests: {', '.join(f'{count} {word}' for word, count in counts.items())}."
            for name, word in tests.items():
                if word in ("failed", "unfinished"):
                    yield f"- {word}: {name}"

    def _steps(self) -> Iterator[str]:
        yield "| Step | | seconds |"
        yield "| --- | --- | --- |"
        for name, outcome in self.outcomes.items():
            yield f"| {name} | {outcome.status} | {outcome.seconds:.0f} |"
        for name, outcome in self.outcomes.items():
            if outcome.status != FINISHED:
                yield f"\n{name}, {outcome.status}:\n```text\n{outcome.cause}\n```"
