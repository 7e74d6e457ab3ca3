"""RoPE (https://arxiv.org/abs/2104.09864) on the output of one matmul for q, k and v.

It rotates in place, so that attention keeps one buffer for its backward pass and nothing copies
the values out. Dimension i of a head turns with dimension i + width/2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024  # Pairs of dimensions in one program.


@triton.jit
def _rope_forward(
    qkv,
    cos,
    sin,
    tokens_numel,
    pairs_numel,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)  # Counted through the heads of q and k.
    is_inside = pairs < pairs_numel
    at = token * WIDTH + pairs // HALF * 2 * HALF + pairs % HALF

    cosines = tl.load(cos + token * HALF + pairs % HALF, is_inside)
    sines = tl.load(sin + token * HALF + pairs % HALF, is_inside)
    first = tl.load(qkv + at, is_inside).to(tl.float32)
    second = tl.load(qkv + at + HALF, is_inside).to(tl.float32)
    tl.store(qkv + at, first * cosines - second * sines, is_inside)
    tl.store(qkv + at + HALF, second * cosines + first * sines, is_inside)


@triton.jit
def _rope_backward(
    query_grad,
    key_grad,
    value_grad,
    cos,
    sin,
    qkv_grad,
    tokens_numel,
    pairs_numel,
    QUERY_WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)  # Counted through all heads.
    columns = pairs // HALF * 2 * HALF + pairs % HALF
    is_inside = pairs < pairs_numel
    is_query = pairs < QUERY_WIDTH // 2
    is_rotated = pairs < (QUERY_WIDTH + KEY_WIDTH) // 2
    is_key = is_rotated & ~is_query
    is_value = is_inside & ~is_rotated

    # Each pair is in one of the three, and the other two loads give it zeros.
    in_query = token * QUERY_WIDTH + columns
    in_key = token * KEY_WIDTH + columns - QUERY_WIDTH
    in_value = in_key - KEY_WIDTH
    first = tl.load(query_grad + in_query, is_query, 0.0).to(tl.float32)
    first += tl.load(key_grad + in_key, is_key, 0.0).to(tl.float32)
    first += tl.load(value_grad + in_value, is_value, 0.0).to(tl.float32)
    second = tl.load(query_grad + in_query + HALF, is_query, 0.0).to(tl.float32)
    second += tl.load(key_grad + in_key + HALF, is_key, 0.0).to(tl.float32)
    second += tl.load(value_grad + in_value + HALF, is_value, 0.0).to(tl.float32)

    # The values turn by an angle of 0.
    cosines = tl.load(cos + token * HALF + pairs % HALF, is_rotated, 1.0)
    sines = tl.load(sin + token * HALF + pairs % HALF, is_rotated, 0.0)
    at = token * (QUERY_WIDTH + 2 * KEY_WIDTH) + columns
    tl.store(qkv_grad + at, first * cosines + second * sines, is_inside)
    tl.store(qkv_grad + at + HALF, second * cosines - first * sines, is_inside)


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, query_heads: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, length, width = qkv.shape
        half = cos.shape[-1]
        kv_heads = (width // (2 * half) - query_heads) // 2
        pairs = (query_heads + kv_heads) * half
        # The compiler leaves this copy out, since nothing else reads the matmul's output.
        rotated = qkv.clone()
        _rope_forward[(rows * length, -(-pairs // _BLOCK))](
            rotated, cos, sin, rows * length, pairs, width, half, _BLOCK
        )
        ctx.save_for_backward(cos, sin)
        heads = rotated.view(rows, length, -1, 2 * half)
        query, key, value = heads.split([query_heads, kv_heads, kv_heads], dim=2)
        return query, key, value

    @staticmethod
    def backward(
        ctx: Any, query_grad: Tensor, key_grad: Tensor, value_grad: Tensor
    ) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        rows, length, query_heads, head_width = query_grad.shape
        query_width, key_width = query_heads * head_width, key_grad.shape[2] * head_width
        qkv_grad = query_grad.new_empty(rows, length, query_width + 2 * key_width)
        pairs = qkv_grad.shape[2] // 2
        _rope_backward[(rows * length, -(-pairs // _BLOCK))](
            query_grad.contiguous(),
            key_grad.contiguous(),
            value_grad.contiguous(),
            cos,
            sin,
            qkv_grad,
            rows * length,
            pairs,
            query_width,
            key_width,
            head_width // 2,
            _BLOCK,
        )
        return qkv_grad, None, None, None


def split_and_rotate(
    qkv: Tensor, cos: Tensor, sin: Tensor, query_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """[rows, length, all heads * head width] -> q, k and v, each [rows, length, heads, head width].

    `cos` and `sin` are [rows or 1, length, 1, head width / 2].
    """
    cos, sin = (each.expand(len(qkv), -1, -1, -1).contiguous() for each in (cos, sin))
    return _SplitAndRotate.apply(qkv.contiguous(), cos, sin, query_heads)
