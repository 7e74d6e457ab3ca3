"""The entropy of attention, read through whichever kernel and mask a block is given."""

import torch
from torch import Tensor

from bytelatent.models.block import Block
from bytelatent.models.ops.kernels import Attend
from bytelatent.models.positions import Rotation
from bytelatent.models.splits import ContextSplit


def attention_entropy(
    block: Block,
    x: Tensor,
    rotation: Rotation | None,
    attend: Attend,
    borrowed: tuple[Tensor, Tensor] | None,
    context: ContextSplit,
) -> Tensor:
    """From a block's inputs: in nats, for each of some queries that are this rank's to count."""
    found = []

    def measure(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        weights = _weights(attend, query, key, value, context).float().clamp(min=0)
        found.append(context.group.sum(torch.special.entr(weights).sum(1)).flatten())
        return attend(query, key, value)

    devices = [x.device] if x.is_cuda else []
    with torch.no_grad(), torch.random.fork_rng(devices):
        block.attention.eval()  # or an adapter would learn from this pass
        try:
            block.attention(block.split.enter(block.attention_norm(x)), rotation, measure, borrowed)
        finally:
            block.attention.train()
    return context.group.own(torch.cat(found)) if found else x.new_empty(0)


def _weights(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, context: ContextSplit
) -> Tensor:
    """[rows, keys, key heads, width]: in each channel, one query's weights.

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
        output = attend(*inputs)[..., :width]
    incoming = context.own(chosen).repeat(rows, 1, key_heads, 1).to(output.dtype)
    return torch.autograd.grad(output, inputs[2], incoming)[0]
