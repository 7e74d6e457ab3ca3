"""From samples to the rows of microbatches."""

from collections.abc import Sequence

import numpy as np

from bytelatent.data.examples.example import CELL, Example
from bytelatent.posttrain.advantages import Sample

_MOST_BRANCHES = int(np.iinfo(CELL["branch"]).max)


def example_of(sample: Sample) -> Example:
    """Only what the model sampled is scored: neither the prompt nor an environment's results."""
    is_sampled = sample.is_sampled or [True] * len(sample.completion)
    is_scored = [False] * len(sample.prompt) + is_sampled
    example = Example.predicting(sample.prompt + sample.completion, is_scored)
    return example.with_scores(sample.scores)


def pair_of(first: Sample, second: Sample) -> Example:
    """A tie teaches nothing, and gets no weight. Nor does a pair that lacks a reward."""
    if first.reward is None or second.reward is None or first.reward == second.reward:
        return example_of(first).against(example_of(second)).unscored()
    chosen, rejected = (first, second) if first.reward > second.reward else (second, first)
    return example_of(chosen).against(example_of(rejected))


def row_of_group(samples: Sequence[Sample]) -> list[Example]:
    """Of one prompt's samples. Its scored tokens keep their order."""
    starts = range(0, len(samples), _MOST_BRANCHES)
    return [_branching(samples[start : start + _MOST_BRANCHES]) for start in starts]


def _branching(samples: Sequence[Sample]) -> Example:
    """Their prompt once, and then each completion as a branch that sees no other."""
    # The prompt's last token predicts a different one in each branch, so each has a copy of it.
    trunk = len(samples[0].prompt) - 1
    first, *others = examples = [example_of(sample) for sample in samples]
    for number, example in enumerate(examples, 1):
        example.cells["branch"][trunk:] = number
    cells = np.concatenate([first.cells, *(each.cells[trunk:] for each in others)])
    extras = {
        name: np.concatenate([values, *(each.extras[name][trunk:] for each in others)])
        for name, values in first.extras.items()
    }
    return Example(cells, extras)
