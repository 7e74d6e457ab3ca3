"""The entropy of attention, read through whichever kernel and mask a block is given."""

import math

import torch
from torch import Tensor

from bytelatent.models.decoder import Block
from bytelatent.models.kernels import Attend
from bytelatent.models.positions import Rotation
from bytelatent.models.splits import ContextSplit


def attention_entropy(
    block: Block,
    x: Tensor,
    rotation: Rotation | None,
    attend: Attend,
    borrowed: tuple[Tensor, Tensor] | None,
    context: ContextSplit,
) -> tuple[float, float]:
    """From a block's inputs: this rank's part of a sum of entropies, and of their number."""
    found = []

    def measure(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        weights, count = _weights(attend, query, key, value, context)
        found.append((torch.special.entr(weights.float().clamp(min=0)).sum().item(), count))
        return query.new_zeros(*query.shape[:3], value.shape[3])

    devices = [x.device] if x.is_cuda else []
    with torch.no_grad(), torch.random.fork_rng(devices):
        block.attention.eval()  # or an adapter would learn from this pass
        try:
            block.attention(block.split.enter(block.attention_norm(x)), rotation, measure, borrowed)
        finally:
            block.attention.train()
    return math.fsum(total for total, _ in found), math.fsum(count for _, count in found)


def _weights(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, context: ContextSplit
) -> tuple[Tensor, float]:
    """[rows, keys, key heads, width]: in each channel, one query's weights. And how many there are.

    No fused kernel returns its weights, but they are the gradient of its output by its values. So
    each channel of the output is given one query of one head, evenly spaced over the row.
    """
    (rows, own_length, heads, _), (key_heads, width) = query.shape, value.shape[2:]
    length, groups = own_length * context.group.size, heads // key_heads
    channels = torch.arange(width, device=query.device)
    chosen = query.new_zeros(1, length, groups, width)
    chosen[0, (2 * channels + 1) * length // (2 * width), channels % groups, channels] = 1
    with torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in (query, key, value)]
        output = attend(*inputs)
    incoming = context.own(chosen).repeat(rows, 1, key_heads, 1).to(output.dtype)
    [weights] = torch.autograd.grad(output, inputs[2], incoming)
    return weights, rows * key_heads * width / context.group.size
