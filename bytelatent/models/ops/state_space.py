"""Mamba-2's recurrence, in the chunked form of https://arxiv.org/abs/2405.21060.

For each head: S = decay * S + key valueᵀ, and output = Sᵀ query.
"""

import torch
from torch import Tensor

from bytelatent.models.ops.chunks import (
    decay_of_one_token,
    decays_in_chunks,
    in_chunks,
    out_of_chunks,
)
from bytelatent.models.ops.linear_scan import linear_scan


def state_space_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    starts: Tensor,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the output, with the shape of `value`, and the last state.

    query, key: [rows, length, groups, state width]. Consecutive heads share a group's.
    value: [rows, length, heads, head width].
    log_decay: [rows, length, heads].
    starts: [rows, length], true where the state is forgotten.
    state: [rows, groups, state width, heads in a group, head width], in fp32.
    """
    (rows, length, groups, state_width), (heads, width) = key.shape, value.shape[2:]
    if state is None:
        shape = (rows, groups, state_width, heads // groups, width)
        state = value.new_zeros(shape, dtype=torch.float32)
    if length == 1:
        return _one_token(query, key, value, decay_of_one_token(log_decay, starts), state)

    def by_group(x: Tensor) -> Tensor:
        return x.unflatten(2, (groups, -1))

    def side_by_side(x: Tensor) -> Tensor:
        """-> [chunks, rows, groups, CHUNK, heads in a group, width]. One matmul then serves all."""
        return by_group(x).transpose(3, 4)

    dtype, decays = value.dtype, decays_in_chunks(log_decay, starts)
    query, key, value = in_chunks(query), in_chunks(key), in_chunks(value)

    scores = (query @ key.mT)[:, :, :, None] * by_group(decays.between)
    from_own_chunk = scores.to(dtype).flatten(2, 3) @ value

    lasting = side_by_side((value * decays.to_end).to(dtype))
    written = (key.mT @ lasting.flatten(-2)).unflatten(-1, (-1, width))
    kept = side_by_side(decays.across)
    states = linear_scan(torch.cat([kept[:1], kept]), torch.cat([state[None], written.float()]))

    read = (query @ states[:-1].to(dtype).flatten(-2)).unflatten(-1, (-1, width))
    from_earlier_chunks = read.transpose(3, 4).flatten(2, 3) * decays.from_start
    output = (from_own_chunk + from_earlier_chunks).to(dtype)
    return out_of_chunks(output, length), states[-1].clone()


def _one_token(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    rows, groups, _, heads, width = state.shape
    kept = state * decay.view(rows, groups, 1, heads, 1)
    state = kept.addcmul(key[:, 0, :, :, None, None], value.reshape(rows, groups, 1, heads, width))
    output = query[:, 0, :, None].float() @ state.flatten(-2)
    return output.reshape(value.shape).to(value.dtype), state
