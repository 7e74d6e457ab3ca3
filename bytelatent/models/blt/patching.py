"""Where patches end. Each answer depends only on its own byte and earlier ones of its document."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.byte_ids import FIRST_BYTE
from bytelatent.core.errors import UserError
from bytelatent.models.blt.config import PatcherConfig
from bytelatent.models.head import VocabularyHead

_HASH_PRIME = 1_000_000_007


class Sample(NamedTuple):
    """Each [rows, length]."""

    tokens: Tensor
    offsets: Tensor
    """From the start of the document, or of the row."""
    entropies: Tensor | None = None


def offsets_in(tokens: Tensor, segment_ids: Tensor | None) -> Tensor:
    places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    if segment_ids is None:
        return places
    return places - (places * (segment_ids != _previous(segment_ids))).cummax(1).values


def patch_ends(config: PatcherConfig, sample: Sample) -> Tensor:
    """[rows, length]: whether the next byte starts a patch. A document's first byte is one."""
    ends = _by_rule(config, sample) | (sample.offsets == 0)
    if config.max_patch_size is None:
        return ends
    places = torch.arange(ends.shape[1], device=ends.device)
    last_end = (places * ends).cummax(1).values
    return (places - last_end) % config.max_patch_size == 0


def _by_rule(config: PatcherConfig, sample: Sample) -> Tensor:
    tokens, offsets, entropies = sample
    if config.rule == "static":
        return (offsets + 1) % int(config.patch_size) == 0
    if config.rule == "space":
        byte, lower = tokens - FIRST_BYTE, (tokens - FIRST_BYTE) | 0x20
        is_word = (byte >= 0x30) & (byte <= 0x39) | (lower >= 0x61) & (lower <= 0x7A)
        is_gap = (byte >= 0) & ~is_word & (byte >> 6 != 0b10)
        return (byte < 0) | is_gap & ~_previous(is_gap)
    assert entropies is not None and config.threshold is not None
    if config.rule == "global":
        return entropies > config.threshold
    rise = entropies - _previous(entropies)
    if config.rule == "monotonic":
        return (rise > config.threshold) | (offsets == 1)
    is_due = (entropies > config.threshold) & (rise > config.min_rise)
    return is_due & (offsets != 2) | (offsets == 1)


def _previous(x: Tensor) -> Tensor:
    return torch.cat([x[:, :1], x[:, :-1]], 1)


def entropy_of(head: VocabularyHead, hidden: Tensor) -> Tensor:
    return torch.special.entr(head.logits(hidden).softmax(-1)).sum(-1)


def calibrated(config: PatcherConfig, samples: Sequence[Sample], tolerance: float) -> PatcherConfig:
    """With the threshold under which the samples' patches have the mean size that is asked for."""
    joined = Sample(
        *(torch.cat([x.flatten() for x in xs])[None] for xs in zip(*samples, strict=True))
    )

    def with_threshold(threshold: float) -> tuple[PatcherConfig, float]:
        tried = config.model_copy(update={"threshold": threshold})
        return tried, joined.tokens.numel() / int(patch_ends(tried, joined).sum())

    low, high = -8.0, 8.0  # beyond what 260 ids allow
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if with_threshold(middle)[1] < config.patch_size else (low, middle)
        )
    best, size = min(map(with_threshold, (low, high)), key=lambda t: abs(t[1] - config.patch_size))
    if abs(size / config.patch_size - 1) > tolerance:
        raise UserError(
            f"No threshold gives patches of {config.patch_size:g} bytes on this text; the nearest "
            f"gives {size:.2f}. Change patcher.patch_size or the rule, or set patcher.threshold."
        )
    return best


def hashes(tokens: Tensor, offsets: Tensor, lengths: Sequence[int], rows: int) -> Tensor:
    """[rows, length, n-grams]: of the ids up to each, with zeros before its document."""
    found, total = {}, torch.zeros_like(tokens)
    for back in range(max(lengths)):
        older = F.pad(tokens, (back, 0))[:, : tokens.shape[1]] * (offsets >= back)
        found[back + 1] = total = total * _HASH_PRIME + older  # which wraps round in 64 bits
    return torch.stack([found[length] for length in lengths], -1) % rows
