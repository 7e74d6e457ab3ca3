"""What a run records of its rollouts: figures for the metrics, and a few of the texts."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from bytelatent.posttrain.rewards import Question
from bytelatent.posttrain.sampling import Completion
from bytelatent.posttrain.verdicts import Verdict
from bytelatent.system.files import Row, append_rows
from bytelatent.train.loop import Callback, Loop

if TYPE_CHECKING:
    from bytelatent.posttrain.rollouts import Rollouts


def mean_reward(verdicts: Sequence[Verdict]) -> dict[str, float]:
    """Empty if no completion has one."""
    totals = [each.total for each in verdicts if each.total is not None]
    return {"reward": fmean(totals)} if totals else {}


def reward_figures(verdicts: Sequence[Verdict]) -> dict[str, float]:
    """With each reward's own mean, and how often it abstained or failed."""
    figures = mean_reward(verdicts)
    for name in verdicts[0].rewards:
        values = [value for each in verdicts if (value := each.rewards[name]) is not None]
        if values:
            figures[f"reward/{name}"] = fmean(values)
        figures[f"abstained/{name}"] = 1 - len(values) / len(verdicts)
        figures[f"failed/{name}"] = sum(name in each.failed for each in verdicts)
    return figures


def length_figures(completions: Sequence[Completion]) -> dict[str, float]:
    lengths = [len(each.tokens) for each in completions]
    return {
        "length": fmean(lengths),
        "longest": max(lengths),
        "ended": fmean(each.has_ended for each in completions),
    }


def turn_figures(completions: Sequence[Completion]) -> dict[str, float]:
    """Empty without an environment."""
    episodes = [each.episode for each in completions if each.episode]
    if not episodes:
        return {}
    return {
        "turns": fmean(each["own_turns"] for each in episodes),
        "tool_errors": sum(each["tool_errors"] for each in episodes),
    }


def shown_row(question: Question, completion: Completion, verdict: Verdict) -> Row:
    row = {
        "prompt": question.prompt,
        "text": completion.text,
        "reward": verdict.total,
        "rewards": verdict.rewards,
    }
    return row | ({"turns": completion.episode["turns"]} if completion.episode else {})


class RolloutLog(Callback):
    """For rank 0: a few completions of each logged step."""

    def __init__(self, source: "Rollouts", freq: int, path: Path) -> None:
        self._source, self._freq, self._path = source, freq, path

    def after_step(self, loop: Loop) -> None:
        if self._source.updates == 1 and (loop.step % self._freq < self._span or loop.step == 1):
            append_rows(self._path, [{"step": loop.step, **row} for row in self._source.shown])

    @property
    def _span(self) -> int:
        return self._source.config.rollout.minibatches * self._source.config.rollout.epochs
