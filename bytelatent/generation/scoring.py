"""Log-probabilities of given continuations."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

import torch
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.generation.batching import batches_by_length
from bytelatent.models.decoder import Decoder
from bytelatent.models.head import VocabularyHead

# A CPU is at full speed by then, and larger batches only add padding and miss its caches.
_MOST_CPU_TOKENS = 1024


class Request(NamedTuple):
    context: Sequence[int]
    """At least one token."""
    continuation: Sequence[int]


class Score(NamedTuple):
    log_prob: float
    is_greedy: bool


@dataclass(frozen=True)
class _Row:
    """Pieces with one context: a trunk with which all begin, then each one's rest as a branch."""

    pieces: dict[int, Request]

    @cached_property
    def parts(self) -> list[Sequence[int]]:
        """The trunk, then the branches. A piece's last token is predicted but never fed."""
        fed = [(*context, *ending[:-1]) for context, ending in self.pieces.values()]
        shared = len(commonprefix(fed))
        return [fed[0][:shared], *(tokens[shared:] for tokens in fed)]

    @property
    def length(self) -> int:
        return sum(map(len, self.parts))


def score(model: Decoder, requests: Sequence[Request], max_tokens: int) -> list[Score]:
    """Requests that share a context compute it once. No score depends on the batching."""
    longest = model.config.context_length
    owners, pieces = [], []
    for number, request in enumerate(requests):
        for piece in _windows(request, longest):
            owners.append(number)
            pieces.append(piece)
    if not model.config.shares_contexts:
        rows = [_Row({number: piece}) for number, piece in enumerate(pieces)]
    else:
        rows = list(_share_contexts(pieces, max(max_tokens, longest), model.config.short_context))
    if model.device.type == "cpu":
        max_tokens = min(max_tokens, _MOST_CPU_TOKENS)
    scores = [Score(0.0, True)] * len(requests)
    for batch in batches_by_length([row.length for row in rows], max_tokens):
        for piece_number, part in _score_rows(model, [rows[i] for i in batch]):
            so_far = scores[owners[piece_number]]
            scores[owners[piece_number]] = Score(
                so_far.log_prob + part.log_prob, so_far.is_greedy and part.is_greedy
            )
    return scores


def lost_context(request: Request, longest: int) -> int:
    """The tokens at the start of its context that `score` never reads."""
    first_piece = min(len(request.continuation), longest)
    return max(0, len(request.context) + first_piece - 1 - longest) if first_piece else 0


def _windows(request: Request, longest: int) -> Iterator[Request]:
    """Cuts a request to the model's length as lm-eval does: each piece gets all the context that
    fits, and each token of the continuation is in one piece."""
    tokens = (*request.context, *request.continuation)
    for start in range(len(request.context), len(tokens), longest):
        stop = min(start + longest, len(tokens))
        yield Request(tokens[max(0, stop - 1 - longest) : start], tokens[start:stop])


def _share_contexts(pieces: Sequence[Request], longest: int, short: int | None) -> Iterator[_Row]:
    groups: dict[tuple[Sequence[int], bool], list[int]] = defaultdict(list)
    for number, (context, ending) in enumerate(pieces):
        is_rotated_as_long = short is not None and len(context) + len(ending) - 1 > short
        groups[context, is_rotated_as_long].append(number)
    for (context, _), numbers in groups.items():
        # Branches pay for attention to each other, which a short context does not make up for.
        room = min(longest, 32 * len(context)) - len(context)
        members: dict[int, Request] = {}
        used = 0
        for number in numbers:
            fed = len(pieces[number].continuation) - 1
            if members and used + fed > room:
                yield _Row(members)
                members, used = {}, 0
            members[number], used = pieces[number], used + fed
        yield _Row(members)


@torch.inference_mode()
def _score_rows(model: Decoder, rows: Sequence[_Row]) -> Iterator[tuple[int, Score]]:
    length, inputs = max(row.length for row in rows), []
    # (place in the flattened batch, target) -> its number. Pieces in a trunk ask the same.
    asked: dict[tuple[int, int], int] = {}
    asked_by: dict[int, list[int]] = {}
    for number, row in enumerate(rows):
        trunk, *branches = row.parts
        tokens, positions, branch_ids = list(trunk), list(range(len(trunk))), [0] * len(trunk)
        for (piece, (context, ending)), branch in zip(row.pieces.items(), branches, strict=True):
            places = [*range(len(trunk)), *range(len(tokens), len(tokens) + len(branch))]
            asked_by[piece] = [
                asked.setdefault((number * length + place, target), len(asked))
                for place, target in zip(places[len(context) - 1 :], ending, strict=True)
            ]
            tokens += branch
            positions += range(len(trunk), len(trunk) + len(branch))
            branch_ids += [piece + 1] * len(branch)
        # Padding comes last, where causality hides it.
        padding = [0] * (length - row.length)
        inputs.append([part + padding for part in (tokens, positions, branch_ids)])

    def read(head: VocabularyHead, hidden: Tensor) -> tuple[Tensor, Tensor]:
        places, targets = to_device(torch.tensor(list(asked)), hidden.device).unbind(1)
        return head.judge(hidden.flatten(0, 1)[places], targets)

    ids, at, labels = to_device(torch.tensor(inputs), model.device).unbind(1)
    has_branches = any(len(row.parts[0]) < row.length for row in rows)
    results = model(ids, at, read, branch_ids=labels if has_branches else None)
    log_probs, is_greedy = (values.tolist() for values in results)
    for piece, mine in asked_by.items():
        yield piece, Score(sum(log_probs[n] for n in mine), all(is_greedy[n] for n in mine))
