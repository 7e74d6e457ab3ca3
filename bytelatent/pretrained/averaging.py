"""The mean of several models' weights (https://arxiv.org/abs/2203.05482)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.data.tokenizer_json import as_tokenizer_json
from bytelatent.models.config import dotted
from bytelatent.pretrained.base import Pretrained, Reader


def mean_of(models: Sequence[Pretrained]) -> Pretrained:
    """All but its weights are the first one's. Adapters are merged before the mean is taken."""
    first, *others = models
    for other in others:
        _check_alike(first, other)
    if not others:
        return first
    return replace(
        first,
        origin=f"the mean of {', '.join(each.origin for each in models)}",
        open_weights=lambda: partial(_read_mean, [each.open_weights() for each in models]),
        open_adapters=None,
        open_draft_layers=None,
    )


def _read_mean(readers: Sequence[Reader], tensors: Mapping[str, Tensor]) -> None:
    """It sums in fp64, so the result is rounded once and does not depend on the order."""
    sums = {name: torch.zeros(each.shape, dtype=torch.float64) for name, each in tensors.items()}
    one = {name: torch.empty(each.shape) for name, each in tensors.items()}
    for read in readers:
        read(one)
        for name, total in sums.items():
            total += one[name]
    for name, tensor in tensors.items():
        tensor.copy_(sums.pop(name) / len(readers))


def _check_alike(first: Pretrained, other: Pretrained) -> None:
    ours, theirs = dotted(first.model.architecture()), dotted(other.model.architecture())
    if differing := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        key = differing[0]
        raise UserError(
            f"Only models of one architecture have a mean. {first.origin} has "
            f"model.{key}={ours.get(key)}, and {other.origin} has {theirs.get(key)}."
        )
    if not (first.tokenizer_config and other.tokenizer_config):
        return
    has_same_files = first.tokenizer.fingerprint == other.tokenizer.fingerprint
    if not has_same_files and _vocabulary(first) != _vocabulary(other):
        raise UserError(
            f"{first.origin} and {other.origin} have other tokenizers, so their rows stand for "
            "other tokens. Average models that began from the same weights."
        )


def _vocabulary(stored: Pretrained) -> dict[str, int]:
    """An export has other files than its checkpoint, but the same tokens."""
    return as_tokenizer_json(stored.tokenizer).get_vocab()
