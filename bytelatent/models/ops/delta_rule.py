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
    corrections, read, last_state, _ = _through_chunks(
        query,
        solution @ value,
        solution @ (key * decays.from_start).to(dtype),
        (key * decays.to_end).to(dtype),
        decays.across,
        state,
    )

    from_own_chunk = (scores * decays.between).to(dtype) @ corrections
    output = (from_own_chunk + read * decays.from_start).to(dtype)
    return out_of_chunks(output, length), last_state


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
    query: Tensor, fresh: Tensor, reading: Tensor, writing: Tensor, kept: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The part that goes chunk by chunk. As one operation, torch.compile does not unroll it.

    Returns the corrections, what the queries read of the state before their chunk, the last state,
    and for the backward pass the state before each chunk.

    fresh: [chunks, rows, heads, CHUNK, value width], the corrections if the state began at zero.
    reading: [chunks, rows, heads, CHUNK, key width], by which the state lessens them.
    writing: the same shape, the keys under which they last to the chunk's end.
    kept: [chunks, rows, heads, 1, 1], the share of the state that outlasts the chunk.
    """
    corrections, _, last, states = _empty_results(query, fresh, reading, writing, kept, state)
    last.copy_(state)
    for chunk in range(len(fresh)):
        states[chunk] = last
        torch.sub(fresh[chunk], reading[chunk] @ states[chunk], out=corrections[chunk])
        torch.addcmul(writing[chunk].mT @ corrections[chunk], kept[chunk], last, out=last)
    return corrections, (query @ states).contiguous(), last, states


@torch.library.custom_op("bytelatent::delta_rule_back_through_chunks", mutates_args=())
def _back_through_chunks(
    corrections_grad: Tensor, read_grad: Tensor, last_grad: Tensor, saved: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `fresh`, of the state after each chunk, and of the first state."""
    query, reading, writing, kept = saved
    fresh_grad, _, state_grad = _empty_gradients(corrections_grad, read_grad, last_grad, saved)
    state_grad.copy_(last_grad)
    # Each chunk's entry is first what its own queries add, and is replaced once that is used.
    after_grad = (query.mT @ read_grad).contiguous()
    for chunk in reversed(range(len(query))):
        from_later = writing[chunk] @ state_grad.to(query.dtype)
        torch.add(corrections_grad[chunk], from_later, out=fresh_grad[chunk])
        within = after_grad[chunk] - reading[chunk].mT @ fresh_grad[chunk]
        after_grad[chunk] = state_grad
        torch.addcmul(within, kept[chunk], state_grad, out=state_grad)
    return fresh_grad, after_grad, state_grad


def _empty_results(
    query: Tensor, fresh: Tensor, reading: Tensor, writing: Tensor, kept: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    corrections, read = fresh.new_empty(fresh.shape), fresh.new_empty(fresh.shape)
    states = fresh.new_empty(fresh.shape[0], *state.shape)
    return corrections, read, state.new_empty(state.shape), states


def _empty_gradients(
    corrections_grad: Tensor, read_grad: Tensor, last_grad: Tensor, saved: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    after_grad = read_grad.new_empty(read_grad.shape[0], *last_grad.shape)
    return read_grad.new_empty(read_grad.shape), after_grad, last_grad.new_empty(last_grad.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    query, _, reading, writing, kept, _ = inputs
    corrections, _, _, states = output
    ctx.save_for_backward(query, reading, writing, kept, corrections, states)
    ctx.mark_non_differentiable(states)


def _backward(
    ctx: Any, corrections_grad: Tensor, read_grad: Tensor, last_grad: Tensor, unused: Tensor
) -> tuple[Tensor, ...]:
    *saved, corrections, states = ctx.saved_tensors
    fresh_grad, after_grad, state_grad = _back_through_chunks(
        corrections_grad, read_grad, last_grad, saved
    )
    query_grad, reading_grad = read_grad @ states.mT, -(fresh_grad @ states.mT)
    writing_grad = corrections @ after_grad.mT
    kept_grad = (states * after_grad).sum((-2, -1), keepdim=True, dtype=state_grad.dtype)
    return query_grad, fresh_grad, reading_grad, writing_grad, kept_grad, state_grad


_through_chunks.register_fake(_empty_results)
_through_chunks.register_autograd(_backward, setup_context=_save)
_back_through_chunks.register_fake(_empty_gradients)
