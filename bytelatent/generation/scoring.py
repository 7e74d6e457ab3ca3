"""Log-probabilities of given continuations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from bytelatent.generation.batching import batches_by_length
from bytelatent.models.decoder import Decoder
from bytelatent.models.head import VocabularyHead


class Request(NamedTuple):
    context: Sequence[int]
    """At least one token."""
    continuation: Sequence[int]


class Score(NamedTuple):
    log_prob: float
    is_greedy: bool


@dataclass
class _Row:
    """A context, then each of its continuations as a branch that sees only the context."""

    context: Sequence[int]
    branches: dict[int, Sequence[int]] = field(default_factory=dict)  # by piece
    length: int = 0


def score(model: Decoder, requests: Sequence[Request], max_tokens: int) -> list[Score]:
    """Requests that share a context compute it once. No score depends on the batching."""
    longest = model.config.context_length
    owners, pieces = [], []
    for number, request in enumerate(requests):
        for piece in _windows(request, longest):
            owners.append(number)
            pieces.append(piece)
    rows = _share_contexts(pieces, longest=max(max_tokens, longest))
    scores = [Score(0.0, True)] * len(requests)
    for batch in batches_by_length([row.length for row in rows], max_tokens):
        for piece_number, part in _score_rows(model, [rows[i] for i in batch]):
            so_far = scores[owners[piece_number]]
            scores[owners[piece_number]] = Score(
                so_far.log_prob + part.log_prob, so_far.is_greedy and part.is_greedy
            )
    return scores


def _windows(request: Request, longest: int) -> Iterator[Request]:
    """Cuts a request to the model's length as lm-eval does: each piece gets all the context that
    fits, and each token of the continuation is in one piece."""
    tokens = (*request.context, *request.continuation)
    for start in range(len(request.context), len(tokens), longest):
        stop = min(start + longest, len(tokens))
        yield Request(tokens[max(0, stop - 1 - longest) : start], tokens[start:stop])


def _share_contexts(pieces: Sequence[Request], longest: int) -> list[_Row]:
    rows = []
    open_rows: dict[Sequence[int], _Row] = {}
    for number, (context, continuation) in enumerate(pieces):
        # A continuation's last token is predicted but never fed.
        fed = len(continuation) - 1
        row = open_rows.get(context)
        # Branches pay for attention to each other, which a short context does not make up for.
        if row is None or row.length + fed > min(longest, 32 * len(context)):
            row = open_rows[context] = _Row(context, length=len(context))
            rows.append(row)
        row.branches[number] = continuation
        row.length += fed
    return rows


@torch.inference_mode()
def _score_rows(model: Decoder, rows: Sequence[_Row]) -> Iterator[tuple[int, Score]]:
    length = max(row.length for row in rows)
    inputs, read_at = [], []
    targets: list[int] = []
    for number, row in enumerate(rows):
        shared = len(row.context)
        tokens, positions, branch_ids = list(row.context), list(range(shared)), [0] * shared
        for branch, continuation in enumerate(row.branches.values(), 1):
            fed, first = len(continuation) - 1, number * length + len(tokens)
            read_at += [number * length + shared - 1, *range(first, first + fed)]
            targets += continuation
            tokens += continuation[:-1]
            positions += range(shared, shared + fed)
            branch_ids += [branch] * fed
        # Padding comes last, where causality hides it.
        inputs.append(
            [part + [0] * (length - row.length) for part in (tokens, positions, branch_ids)]
        )

    def read(head: VocabularyHead, hidden: Tensor) -> tuple[Tensor, Tensor]:
        at, wanted = torch.tensor([read_at, targets], device=hidden.device)
        return head.judge(hidden.flatten(0, 1)[at], wanted)

    ids, places, branches = torch.tensor(inputs, device=model.device).unbind(1)
    has_branches = any(len(row.branches) > 1 for row in rows)
    log_probs, is_greedy = model(ids, places, read, branch_ids=branches if has_branches else None)
    sizes = {piece: len(tokens) for row in rows for piece, tokens in row.branches.items()}
    parts = (values.cpu().split(list(sizes.values())) for values in (log_probs, is_greedy))
    for piece, piece_log_probs, piece_is_greedy in zip(sizes, *parts, strict=True):
        yield piece, Score(piece_log_probs.double().sum().item(), bool(piece_is_greedy.all()))
