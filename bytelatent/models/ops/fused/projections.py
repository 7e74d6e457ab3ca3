"""One matmul for several projections of the same input.

Each keeps its own parameter, and with it its name, its shards and its place in a checkpoint. Their
weights are copied side by side for each pass, which costs less than it saves once there are many
tokens: the input is read once, and its gradient is not a sum of several.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bytelatent.core.precision import to_compute_dtype
from bytelatent.core.shards import compute_weight, local_shard
from bytelatent.models.layers import Linear
from bytelatent.models.ops.matmul import linear


def is_unobserved(module: nn.Module) -> bool:
    """A fused form does not call the module, so it would pass over any hook on it."""
    return not (module._forward_hooks or module._forward_pre_hooks)


def can_join(x: Tensor, projections: Sequence[nn.Module | None]) -> bool:
    outputs = 0
    for each in projections:
        if type(each) is not Linear or not is_unobserved(each):
            return False
        if each.matmul is not linear or each.adapter is not None or each.quantized is not None:
            return False
        outputs += len(local_shard(each.weight))
    # The copy moves two bytes for each that the weights have, and a token saves about four times
    # its own. Where the length varies, asking for it would make the compiler start anew.
    return statically_known_true(2 * x.shape[0] * x.shape[1] >= outputs)


def joined(x: Tensor, projections: Sequence[Linear]) -> Tensor:
    """[rows, length, dim] -> [rows, length, all of their outputs, side by side]."""
    weight = torch.cat([to_compute_dtype(compute_weight(each.weight)) for each in projections])
    biases = [compute_weight(each.bias) for each in projections if each.bias is not None]
    return linear(x, weight, torch.cat(biases) if biases else None)
