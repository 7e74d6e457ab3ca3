"""The batch source of reinforcement learning."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.protocols import Executor, Head, Reading
from bytelatent.core.seeds import derive_seed
from bytelatent.data.examples.example import Example
from bytelatent.data.examples.loader import Collator, Cursor
from bytelatent.data.examples.plan import Plan
from bytelatent.objectives.online_config import GrpoConfig, Online, PolicyGradientConfig, PpoConfig
from bytelatent.parallel.world import World
from bytelatent.posttrain.advantages import Sample, credit_by_critic, credit_within_groups
from bytelatent.posttrain.reference import log_probs
from bytelatent.posttrain.rewards import Question
from bytelatent.posttrain.sampling import Judge, Sampler
from bytelatent.system.files import Row, append_rows
from bytelatent.train.loop import Callback, Loop

_SAMPLES_SHOWN = 4


def question_in(plan: Plan, row: int, as_chat: bool) -> Question:
    [(source, number)] = plan.keys_of(row)
    store = plan.sources[source].store
    return Question.of(store[number].cells["token"].tolist(), store.note(number), as_chat)


@dataclass
class Rollouts:
    """Every rank knows all of a rollout, so its state belongs to no layout."""

    config: Online
    cursor: Cursor
    collate: Collator
    sample: Sampler
    judge: Judge
    policy: Executor
    reference: Executor | None
    world: World
    seed: int
    samples: list[Sample] = field(default_factory=list)
    updates: int = 0
    """Made on those samples."""
    figures: dict[str, float] = field(default_factory=dict)
    shown: list[Row] = field(default_factory=list)

    def restore(self, saved: Mapping[str, Any]) -> None:
        """After a change to the batch or the rollouts, what is left of the last one is dropped."""
        if len(saved["samples"]) == self._per_update * self.config.rollout.minibatches:
            self.samples = [Sample(**each) for each in saved["samples"]]
            self.updates, self.figures = saved["updates"], saved["figures"]

    def next_update(self) -> list[Batch]:
        if self._is_used_up:
            self.samples, self.updates = self._roll_out(), 0
        start = self.updates % self.config.rollout.minibatches * self._per_update
        self.updates += 1
        samples = self.samples[start : start + self._per_update]
        if isinstance(self.config, PolicyGradientConfig):
            return self._rows_of(samples)
        pairs = list(zip(samples[::2], samples[1::2], strict=True))
        return self.collate({a.number: [_paired(a, b)] for a, b in self._mine(pairs)})

    def state(self) -> dict[str, Any]:
        left = [] if self._is_used_up else list(map(asdict, self.samples))
        return self.cursor.state() | {
            "samples": left,
            "updates": self.updates,
            "figures": self.figures,
        }

    def statistics(self) -> dict[str, float]:
        figures = self.figures | self.cursor.statistics()
        return {name: value * (self.world.data_rank == 0) for name, value in figures.items()}

    def close(self) -> None:
        self.sample.close()

    @property
    def _per_update(self) -> int:
        return self.collate.config.rows_per_update * self.config.completions_per_prompt

    @property
    def _is_used_up(self) -> bool:
        rollout = self.config.rollout
        return not self.samples or self.updates >= rollout.minibatches * rollout.epochs

    def _mine(self, items: Sequence[Any]) -> Sequence[Any]:
        return items[self.world.data_rank :: self.world.layout.data]

    def _rows_of(self, samples: Sequence[Sample]) -> list[Batch]:
        return self.collate({sample.number: [_fed(sample)] for sample in self._mine(samples)})

    def _roll_out(self) -> list[Sample]:
        config, data, each = self.config, self.collate.config, self.config.completions_per_prompt
        rows = self.cursor.take(data.rows_per_update * config.rollout.minibatches)
        asked = [question_in(self.cursor.plan, row, data.prompts_as_chat) for row in rows]
        questions = {
            row * each + n: q for row, q in zip(rows, asked, strict=True) for n in range(each)
        }
        orders = [(q.tokens, derive_seed(self.seed, "rollout", n)) for n, q in questions.items()]
        cases = list(zip(questions.values(), self.sample(orders), strict=True))
        samples = [
            Sample(number, question.tokens, completion.tokens, reward)
            for number, (question, completion), reward in zip(
                questions, cases, self.judge(cases), strict=True
            )
        ]
        self._score(samples)
        if isinstance(config, GrpoConfig):
            credit_within_groups(samples, config)
        elif isinstance(config, PpoConfig):
            credit_by_critic(samples, config)

        rewards = [sample.reward for sample in samples]
        self.figures = {
            "reward": fmean(rewards),
            "length": fmean(len(sample.completion) for sample in samples),
            "ended": fmean(completion.has_ended for _, completion in cases),
        }
        if each > 1:
            groups = (rewards[start : start + each] for start in range(0, len(rewards), each))
            self.figures["tied"] = fmean(len(set(group)) == 1 for group in groups)
        self.shown = [
            {"prompt": question.prompt, "text": completion.text, "reward": reward}
            for (question, completion), reward in zip(cases[:_SAMPLES_SHOWN], rewards, strict=False)
        ]
        return samples

    def _score(self, samples: Sequence[Sample]) -> None:
        """By the trainer's own forward pass, so that a ratio starts at exactly 1."""
        rollout = self.config.rollout
        read = partial(log_probs, temperature=rollout.temperature)

        def with_values(batch: Batch, head: Head, hidden: Tensor) -> Tensor:
            return torch.stack([read(batch, head, hidden), head.values(batch.select(hidden))], 1)

        if self.reference:
            self._record(samples, self.reference, read, "reference")
        if isinstance(self.config, PpoConfig):
            self._record(samples, self.policy, with_values, "old", "values")
        elif isinstance(self.config, GrpoConfig) and rollout.minibatches * rollout.epochs > 1:
            self._record(samples, self.policy, read, "old")

    def _record(
        self, samples: Sequence[Sample], model: Executor, read: Reading, *names: str
    ) -> None:
        batches, mine = self._rows_of(samples), dict[int, list[list[float]]]()
        for batch, values in zip(batches, model.score(batches, read), strict=True):
            by_row = values.view(-1, len(names)).split(batch.loss_weights.count_nonzero(1).tolist())
            mine |= {
                n: part.T.tolist() for n, part in zip(batch.row_ids.tolist(), by_row, strict=True)
            }
        in_order = [mine[sample.number] for sample in self._mine(samples)]
        shares = self.world.gather_over_data(in_order)
        for data_rank, share in enumerate(shares):
            for sample, lists in zip(samples[data_rank :: len(shares)], share, strict=True):
                sample.scores.update(zip(names, lists, strict=True))


def _fed(sample: Sample) -> Example:
    is_sampled = [False] * len(sample.prompt) + [True] * len(sample.completion)
    return Example.predicting(sample.prompt + sample.completion, is_sampled).with_scores(
        sample.scores
    )


def _paired(first: Sample, second: Sample) -> Example:
    """A tie teaches nothing, and gets no weight."""
    chosen, rejected = (first, second) if first.reward >= second.reward else (second, first)
    pair = _fed(chosen).against(_fed(rejected))
    return pair if chosen.reward > rejected.reward else pair.unscored()


class RolloutLog(Callback):
    """For rank 0: a few completions of each logged step."""

    def __init__(self, source: Rollouts, freq: int, path: Path) -> None:
        self._source, self._freq, self._path = source, freq, path

    def after_step(self, loop: Loop) -> None:
        if self._source.updates == 1 and (loop.step % self._freq < self._span or loop.step == 1):
            append_rows(self._path, [{"step": loop.step, **row} for row in self._source.shown])

    @property
    def _span(self) -> int:
        return self._source.config.rollout.minibatches * self._source.config.rollout.epochs
