"""The gated delta rule, in the chunked form of https://arxiv.org/abs/2412.06464.

For each head: S = decay * S; S = S + key (strength * (value - Sᵀ key))ᵀ; and output = Sᵀ query.
So a token writes a correction: what its value lacks of what the state has for its key already.
"""

from typing import Any

import torch
from torch import Tensor

from bytelatent.models.ops.chunks import (
    CHUNK,
    decay_of_one_token,
    decays_in_chunks,
    in_chunks,
    out_of_chunks,
)


def delta_rule_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    starts: Tensor,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the output, with the shape of `value`, and the last state.

    query, key: [rows, length, key heads, key width]. Consecutive heads share a key head.
    value: [rows, length, heads, value width].
    log_decay, strength: [rows, length, heads].
    starts: [rows, length], true where the state is forgotten.
    state: [rows, heads, key width, value width], in fp32.
    """
    (rows, length, heads, width), (key_heads, key_width) = value.shape, key.shape[2:]
    if state is None:
        state = value.new_zeros(rows, heads, key_width, width, dtype=torch.float32)

    def for_each_head(x: Tensor) -> Tensor:
        return x if heads == key_heads else x.repeat_interleave(heads // key_heads, dim=2)

    if length == 1:
        decay = decay_of_one_token(log_decay, starts)
        return _one_token(for_each_head(query), for_each_head(key), value, decay, strength, state)

    dtype, decays = value.dtype, decays_in_chunks(log_decay, starts)
    query, key, value = in_chunks(query), in_chunks(key), in_chunks(value)
    strength = in_chunks(strength[..., None].float())
    scores, overlaps = for_each_head(query @ key.mT), for_each_head(key @ key.mT)
    query, key = for_each_head(query), for_each_head(key)

    # Each correction depends on those before it in its chunk, which makes a triangular system.
    inverse = _inverse_with_unit_diagonal(strength * overlaps * decays.between)
    solution = (inverse * strength.mT).to(dtype)
    corrections, states = _through_chunks(
        solution @ value,
        solution @ (key * decays.from_start).to(dtype),
        (key * decays.to_end).to(dtype),
        decays.across,
        state,
    )

    from_own_chunk = (scores * decays.between).to(dtype) @ corrections
    from_earlier_chunks = (query @ states[:-1].to(dtype)) * decays.from_start
    output = (from_own_chunk + from_earlier_chunks).to(dtype)
    return out_of_chunks(output, length), states[-1].clone()


def _one_token(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    dtype = value.dtype
    # Each becomes [rows, heads, 1, its width].
    query, key, value = (x.transpose(1, 2).float() for x in (query, key, value))
    state = state * decay
    correction = strength.mT[..., None] * (value - key @ state)
    state = state.addcmul(key.mT, correction)
    return (query @ state).transpose(1, 2).to(dtype), state


def _inverse_with_unit_diagonal(matrices: Tensor) -> Tensor:
    """Of the matrices that have ones on the diagonal, and these entries below it."""
    identity = torch.eye(CHUNK, dtype=matrices.dtype, device=matrices.device)
    return torch.linalg.solve_triangular(matrices, identity, upper=False, unitriangular=True)


@torch.library.custom_op("bytelatent::delta_rule_through_chunks", mutates_args=())
def _through_chunks(
    fresh: Tensor, reading: Tensor, writing: Tensor, kept: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The part that goes chunk by chunk. As one operation, torch.compile does not unroll it.

    Returns the corrections, and the states before each chunk and after the last.

    fresh: [chunks, rows, heads, CHUNK, value width], the corrections if the state began at zero.
    reading: [chunks, rows, heads, CHUNK, key width], by which the state lessens them.
    writing: the same shape, the keys under which they last to the chunk's end.
    kept: [chunks, rows, heads, 1, 1], the share of the state that outlasts the chunk.
    """
    corrections, states = _empty_results(fresh, reading, writing, kept, state)
    states[0] = state
    for chunk in range(len(fresh)):
        before = states[chunk]
        torch.sub(fresh[chunk], reading[chunk] @ before.to(fresh.dtype), out=corrections[chunk])
        written = writing[chunk].mT @ corrections[chunk]
        torch.addcmul(written, kept[chunk], before, out=states[chunk + 1])
    return corrections, states


@torch.library.custom_op("bytelatent::delta_rule_back_through_chunks", mutates_args=())
def _back_through_chunks(
    corrections_grad: Tensor, states_grad: Tensor, reading: Tensor, writing: Tensor, kept: Tensor
) -> tuple[Tensor, Tensor]:
    """Adds to both gradients what reaches them through the later chunks."""
    corrections_grad = corrections_grad.clone(memory_format=torch.contiguous_format)
    states_grad = states_grad.clone(memory_format=torch.contiguous_format)
    for chunk in reversed(range(len(reading))):
        after = states_grad[chunk + 1]
        corrections_grad[chunk].add_(writing[chunk] @ after.to(writing.dtype))
        states_grad[chunk].addcmul_(kept[chunk], after)
        states_grad[chunk].sub_(reading[chunk].mT @ corrections_grad[chunk])
    return corrections_grad, states_grad


def _empty_results(
    fresh: Tensor, reading: Tensor, writing: Tensor, kept: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    return fresh.new_empty(fresh.shape), state.new_empty(fresh.shape[0] + 1, *state.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[1:4], *output)


def _backward(ctx: Any, corrections_grad: Tensor, states_grad: Tensor) -> tuple[Tensor, ...]:
    reading, writing, kept, corrections, states = ctx.saved_tensors
    fresh_grad, states_grad = _back_through_chunks(
        corrections_grad, states_grad, reading, writing, kept
    )
    before, after_grad, dtype = states[:-1], states_grad[1:], corrections.dtype
    reading_grad = -(fresh_grad @ before.to(dtype).mT)
    writing_grad = corrections @ after_grad.to(dtype).mT
    kept_grad = (before * after_grad).sum((-2, -1), keepdim=True)
    return fresh_grad, reading_grad, writing_grad, kept_grad, states_grad[0]


_through_chunks.register_fake(_empty_results)
_through_chunks.register_autograd(_backward, setup_context=_save)
_back_through_chunks.register_fake(lambda *each: tuple(x.new_empty(x.shape) for x in each[:2]))
