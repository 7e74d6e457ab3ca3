"""The batch source of on-policy distillation (GKD, https://arxiv.org/abs/2306.13649)."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bytelatent.core.batch import Batch
from bytelatent.core.seeds import derive_seed
from bytelatent.data.examples.example import Example
from bytelatent.data.examples.loader import PlannedRows
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.objectives.distillation import IS_SAMPLED
from bytelatent.objectives.distillation_config import DistillConfig
from bytelatent.posttrain.sampling import Order, Sampler
from bytelatent.system.files import Row, append_rows
from bytelatent.train.loop import Callback, Loop

_SAMPLES_SHOWN = 4


@dataclass
class StudentSamples:
    """In a share of the updates, the student's own replies take the place of the data's.

    Which updates those are, and each sample's seed, follow from the rows' numbers. So it has no
    state but the rows', and a resume on any layout draws the same samples.
    """

    config: DistillConfig
    rows: PlannedRows
    sample: Sampler
    tokenizer: Tokenizer
    seed: int
    sampled_share: float = 0.0
    """Of the last update's rows."""
    shown: list[Row] = field(default_factory=list)
    _waiting: range | None = None
    """The rows of an update whose sampling was interrupted."""

    def next_update(self) -> list[Batch]:
        cursor, collate = self.rows.cursor, self.rows.collate
        self._waiting = numbers = self._waiting or cursor.take(collate.config.rows_per_update)
        coin = random.Random(derive_seed(self.seed, "on policy", numbers.start))
        samples = self._sample_replies(numbers) if coin.random() < self.config.on_policy else {}
        self.sampled_share = len(samples) / len(numbers)

        examples = {}
        for number in numbers[self.rows.rank :: self.rows.ranks]:
            is_sampled = number in samples
            [example] = [samples[number]] if is_sampled else cursor.plan.examples_of(number)
            flags = [float(is_sampled)] * int(example.is_scored.sum())
            examples[number] = [example.with_scores({IS_SAMPLED: flags})]
        self._waiting = None
        return collate(examples)

    def state(self) -> dict[str, Any]:
        return self.rows.state()

    def statistics(self) -> dict[str, float]:
        return self.rows.statistics() | {"on_policy": self.sampled_share * (self.rows.rank == 0)}

    def close(self) -> None:
        self.sample.close()

    def _sample_replies(self, numbers: range) -> Mapping[int, Example]:
        """Collective. A row whose prompt leaves a sample no room keeps the data's reply."""
        longest = self.rows.collate.config.seq_len - self.config.rollout.max_new_tokens
        prompts = {}
        for number in numbers:
            [example] = self.rows.cursor.plan.examples_of(number)
            if len(prompt := prompt_of(example)) <= longest:
                prompts[number] = prompt
        orders = [
            Order(prompt, derive_seed(self.seed, "rollout", number))
            for number, prompt in prompts.items()
        ]
        completions = self.sample(orders) if orders else []
        pairs = list(zip(prompts.values(), completions, strict=True))
        self.shown = [
            {"prompt": self.tokenizer.decode(prompt), "text": completion.text}
            for prompt, completion in pairs[:_SAMPLES_SHOWN]
        ]
        return {
            number: with_reply(prompt, completion.tokens)
            for number, (prompt, completion) in zip(prompts, pairs, strict=True)
        }


def prompt_of(example: Example) -> list[int]:
    """All that comes before the last reply. A prompt without one is scored at its last token."""
    unscored = np.flatnonzero(~example.is_scored)
    first_scored = unscored[-1] + 1 if len(unscored) else 0
    return example.cells["token"][: first_scored + 1].tolist()


def with_reply(prompt: list[int], reply: list[int]) -> Example:
    return Example.predicting(prompt + reply, [False] * len(prompt) + [True] * len(reply))


class SampleLog(Callback):
    """For rank 0: a few of the student's samples, from each logged step that has any."""

    def __init__(self, source: StudentSamples, freq: int, path: Path) -> None:
        self._source, self._freq, self._path = source, freq, path

    def after_step(self, loop: Loop) -> None:
        if self._source.sampled_share and (loop.step % self._freq == 0 or loop.step == 1):
            append_rows(self._path, [{"step": loop.step, **row} for row in self._source.shown])
