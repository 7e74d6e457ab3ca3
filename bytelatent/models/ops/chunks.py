"""What the chunked recurrences share.

Within a chunk, a recurrence is a few matmuls, as attention is. Only the state at each chunk's end
goes on to the next, so the time for a token does not grow with the length.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
# Smaller shares would lead to denormal numbers, on which some CPUs are a hundred times slower.
_LOG_OF_NOTHING = -60.0


def in_chunks(x: Tensor) -> Tensor:
    """[rows, length, heads, width] -> [chunks, rows, heads, CHUNK, width], filled up with zeros."""
    length = x.shape[1]
    chunks = (length + CHUNK - 1) // CHUNK
    padded = F.pad(x, (0, 0, 0, 0, 0, chunks * CHUNK - length))
    return padded.unflatten(1, (chunks, CHUNK)).permute(1, 0, 3, 2, 4)


def out_of_chunks(x: Tensor, length: int) -> Tensor:
    return x.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length]


class Decays(NamedTuple):
    """The shares of the state that are left after a time, in fp32. None outlasts a document."""

    between: Tensor
    """[chunks, rows, heads, CHUNK, CHUNK]: at each token, of what each one has written."""
    from_start: Tensor
    """[chunks, rows, heads, CHUNK, 1]: at each token, of the state that the chunk began with."""
    to_end: Tensor
    """[chunks, rows, heads, CHUNK, 1]: at the chunk's end, of what each token has written."""

    @property
    def across(self) -> Tensor:
        """[chunks, rows, heads, 1, 1]: at the chunk's end, of the state that it began with."""
        return self.from_start[..., -1:, :]


def decays_in_chunks(log_decay: Tensor, starts: Tensor) -> Decays:
    """`log_decay` is [rows, length, heads], and `starts` is [rows, length]."""
    documents = in_chunks(starts[..., None, None].int()).cumsum(-2)  # [chunks, rows, 1, CHUNK, 1]
    sees = (documents == documents.mT).tril()
    # A running sum over the whole chunk would round each document's decays by those before it.
    steps = in_chunks(log_decay[..., None].float())
    totals = (steps.mT * sees).sum(-1, keepdim=True)
    return Decays(
        between=_exp_where(sees, totals - totals.mT),
        from_start=_exp_where(documents == 0, totals),
        to_end=_exp_where(sees[..., -1:, :].mT, totals[..., -1:, :] - totals),
    )


def _exp_where(counts: Tensor, exponent: Tensor) -> Tensor:
    """0 elsewhere."""
    return exponent.where(counts & (exponent > _LOG_OF_NOTHING), -torch.inf).exp()


def decay_of_one_token(log_decay: Tensor, starts: Tensor) -> Tensor:
    """[rows, 1, heads] and [rows, 1] -> [rows, heads, 1, 1]."""
    return (log_decay[:, 0].float().exp() * ~starts)[..., None, None]
