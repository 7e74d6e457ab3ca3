"""The batch source of reinforcement learning."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.protocols import Executor, Head, Reading
from bytelatent.data.examples.loader import Collator, Cursor
from bytelatent.objectives.online_config import GrpoConfig, Online, PolicyGradientConfig, PpoConfig
from bytelatent.parallel.world import World
from bytelatent.posttrain import rollout_log
from bytelatent.posttrain.advantages import Sample, credit_by_critic, credit_within_groups
from bytelatent.posttrain.reference import log_probs
from bytelatent.posttrain.rewards import Question
from bytelatent.posttrain.rollout_queue import RolloutQueue
from bytelatent.posttrain.rollout_rows import example_of, pair_of, row_of_group
from bytelatent.posttrain.sampling import Completion, Sampler
from bytelatent.posttrain.verdicts import Judge, Verdict
from bytelatent.system.files import Row

_SAMPLES_SHOWN = 4


class Group(NamedTuple):
    """One prompt's completions."""

    row: int
    question: Question
    completions: Sequence[Completion]
    verdicts: Sequence[Verdict]
    staleness: int
    """The updates that the policy has had since it wrote them."""

    @property
    def tells_good_from_bad(self) -> bool:
        """Penalties for length do not count: they would keep a group that is wrong throughout."""
        return len({each.merit for each in self.verdicts} - {None}) > 1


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

    def __post_init__(self) -> None:
        data = self.collate.config
        # Only GRPO has the later options. Their defaults leave the other objectives as they are.
        self._options = self.config if isinstance(self.config, GrpoConfig) else GrpoConfig()
        self._queue = RolloutQueue(
            self.config,
            self.cursor,
            prompts_in_a_lot=data.rows_per_update * self.config.rollout.minibatches,
            prompts_as_chat=data.prompts_as_chat,
            seed=self.seed,
            ahead=self._options.max_staleness,
        )

    def restore(self, saved: Mapping[str, Any]) -> None:
        """After a change to the batch or the rollouts, what is left of the last one is dropped."""
        self._queue.restore(saved.get("queue", []))
        samples = [Sample(**each) for each in saved["samples"]]
        is_whole = len(samples) == self._per_update * self.config.rollout.minibatches
        if is_whole and self._optional_scores <= samples[0].scores.keys():
            self.samples = samples
            self.updates, self.figures = saved["updates"], saved["figures"]

    def next_update(self) -> list[Batch]:
        if self._is_used_up:
            with self._queue.taking_back_on_error():
                self.samples, self.updates = self._roll_out(), 0
        start = self.updates % self.config.rollout.minibatches * self._per_update
        self.updates += 1
        self._queue.note_update()
        samples = self.samples[start : start + self._per_update]
        if isinstance(self.config, PolicyGradientConfig):
            return self._rows_of(samples)
        pairs = list(zip(samples[::2], samples[1::2], strict=True))
        return self.collate({a.number: [pair_of(a, b)] for a, b in self._mine(pairs)})

    def state(self) -> dict[str, Any]:
        left = [] if self._is_used_up else list(map(asdict, self.samples))
        return self.cursor.state() | {
            "samples": left,
            "updates": self.updates,
            "figures": self.figures,
            "queue": self._queue.state(),
        }

    def statistics(self) -> dict[str, float]:
        figures = self.figures | self.cursor.statistics()
        return {name: value * (self.world.data_rank == 0) for name, value in figures.items()}

    def close(self) -> None:
        self.sample.close()
        self._queue.drop_unfinished()

    @property
    def _per_update(self) -> int:
        return self.collate.config.rows_per_update * self.config.completions_per_prompt

    @property
    def _is_used_up(self) -> bool:
        rollout = self.config.rollout
        return not self.samples or self.updates >= rollout.minibatches * rollout.epochs

    @property
    def _optional_scores(self) -> set[str]:
        """Those that the loss reads under this config, and a rollout under another may lack."""
        is_needed = {
            "reference": self.config.needs_reference,
            "sampler": self.config.needs_sampler_log_probs,
            "is_kept": self._options.mask_truncated,
            "mean_length": self._options.average == "rollout_token",
        }
        return {name for name in is_needed if is_needed[name]}

    def _mine(self, items: Sequence[Any]) -> Sequence[Any]:
        return self._share_of(self.world.data_rank, items)

    def _share_of(self, rank: int, items: Sequence[Any]) -> Sequence[Any]:
        ranks = self.world.layout.data
        if self._options.share_prompts:  # A group's samples stay together.
            share = len(items) // ranks
            return items[rank * share : (rank + 1) * share]
        return items[rank::ranks]

    def _rows_of(self, samples: Sequence[Sample]) -> list[Batch]:
        mine = self._mine(samples)
        if self._options.share_prompts:
            size = self.config.completions_per_prompt
            groups = (mine[start : start + size] for start in range(0, len(mine), size))
            return self.collate({group[0].number: row_of_group(group) for group in groups})
        return self.collate({sample.number: [example_of(sample)] for sample in mine})

    def _roll_out(self) -> list[Sample]:
        sampled, kept = self._sample_enough_groups()
        self._describe(sampled, kept)
        samples = [sample for group in kept for sample in self._samples_of(group)]
        self._score(samples)
        if isinstance(self.config, GrpoConfig):
            credit_within_groups(samples, self.config)
            self._mark_what_counts(samples, self.config)
        elif isinstance(self.config, PpoConfig):
            credit_by_critic(samples, self.config)
        return samples

    def _sample_enough_groups(self) -> tuple[list[Group], list[Group]]:
        """All that were sampled, and those to train on.

        This is DAPO's dynamic sampling (https://arxiv.org/abs/2503.14476). When its rounds run
        out, groups that tie fill the batch, since every rank needs the same number of rows.
        """
        sampled = self._sample_groups()
        wanted = len(sampled)
        for _ in range(self._options.resample_rounds):
            if sum(group.tells_good_from_bad for group in sampled) >= wanted:
                break
            sampled += self._sample_groups()
        useful_first = sorted(sampled, key=lambda group: not group.tells_good_from_bad)
        return sampled, sorted(useful_first[:wanted], key=lambda group: group.row)

    def _sample_groups(self) -> list[Group]:
        size = self.config.completions_per_prompt
        lot, completions = self._queue.take(self.sample)
        questions = [question for question in lot.questions.values() for _ in range(size)]
        verdicts = self.judge(list(zip(questions, completions, strict=True)))
        groups = []
        for number, (row, question) in enumerate(lot.questions.items()):
            own = slice(number * size, (number + 1) * size)
            groups.append(Group(row, question, completions[own], verdicts[own], lot.age))
        return groups

    def _samples_of(self, group: Group) -> list[Sample]:
        first_number = group.row * len(group.completions)
        samples: list[Sample] = []
        for completion, verdict in zip(group.completions, group.verdicts, strict=True):
            sample = Sample(
                number=first_number + len(samples),
                prompt=group.question.tokens,
                completion=completion.tokens,
                reward=verdict.total,
                is_sampled=completion.is_sampled,
                has_ended=completion.has_ended,
                rewards=dict(verdict.rewards),
            )
            if self.config.needs_sampler_log_probs:
                assert completion.log_probs is not None
                sample.scores["sampler"] = completion.log_probs
            samples.append(sample)
        return samples

    def _describe(self, sampled: Sequence[Group], kept: Sequence[Group]) -> None:
        """The figures are of all that was sampled, since resampling picks by the reward."""
        completions = [each for group in sampled for each in group.completions]
        verdicts = [each for group in sampled for each in group.verdicts]
        self.figures = {
            **rollout_log.reward_figures(verdicts),
            **rollout_log.length_figures(completions),
            **rollout_log.turn_figures(completions),
        }
        if self.config.completions_per_prompt > 1:
            totals = ({each.total for each in group.verdicts} - {None} for group in sampled)
            self.figures["tied"] = fmean(len(distinct) <= 1 for distinct in totals)
        if self._options.resample_rounds:
            self.figures["dropped_groups"] = len(sampled) - len(kept)
        if self._options.max_staleness:
            self.figures["staleness"] = max(group.staleness for group in kept)
        self.shown = [
            rollout_log.shown_row(group.question, completion, verdict)
            for group in kept[:_SAMPLES_SHOWN]
            for completion, verdict in zip(group.completions, group.verdicts, strict=True)
        ][:_SAMPLES_SHOWN]

    @staticmethod
    def _mark_what_counts(samples: Sequence[Sample], config: GrpoConfig) -> None:
        is_kept = [sample.has_ended or not config.mask_truncated for sample in samples]
        lengths = [sample.sampled_tokens for sample in samples]
        mean_length = fmean(length * kept for length, kept in zip(lengths, is_kept, strict=True))
        for sample, kept in zip(samples, is_kept, strict=True):
            if config.mask_truncated:
                sample.scores["is_kept"] = [float(kept)] * sample.sampled_tokens
            if config.average == "rollout_token":
                sample.scores["mean_length"] = [mean_length] * sample.sampled_tokens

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
        batches = self._rows_of(samples)
        by_row: dict[int, Tensor] = {}
        for batch, values in zip(batches, model.score(batches, read), strict=True):
            parts = values.view(-1, len(names)).split(batch.loss_weights.count_nonzero(1).tolist())
            by_row.update(zip(batch.row_ids.tolist(), parts, strict=True))

        # A row has the number of its first sample, so this is the order of this rank's tokens.
        mine = self._mine(samples)
        in_order = torch.cat([by_row[each.number] for each in mine if each.number in by_row])
        by_sample = in_order.split([each.sampled_tokens for each in mine])
        shares = self.world.gather_over_data([part.T.tolist() for part in by_sample])
        for rank, share in enumerate(shares):
            for sample, lists in zip(self._share_of(rank, samples), share, strict=True):
                sample.scores.update(zip(names, lists, strict=True))
