"""The matmul of a linear layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.precision import to_compute_dtype
from bytelatent.models.ops import products
from bytelatent.models.ops.grouped import grouped_linear

_FEW_ROWS = 64


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, ends: Tensor | None = None
) -> Tensor:
    """With `ends`, of a stack of matrices, as in `grouped_linear`, and with a bias for each row."""
    if ends is None:
        return _plain(x, weight, bias)
    y = grouped_linear(to_compute_dtype(x), to_compute_dtype(weight), ends)
    return y if bias is None else y + bias.to(y.dtype)


def bias_of_each_row(biases: Tensor, ends: Tensor, rows: int) -> Tensor:
    """[groups, outputs] -> [rows, outputs]. Rows after the last group's end get zeros."""
    places = torch.arange(rows, dtype=ends.dtype, device=ends.device)
    return F.embedding(torch.searchsorted(ends, places, right=True), F.pad(biases, (0, 0, 0, 1)))


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, and about twice as fast for the few rows of a decoding step on a CPU.

    There BLAS uses one thread for a single row, and copies the whole weight for several. With
    the weight on the left, in one slab for each thread, it is read once, in place, by all.
    """
    if torch.compiler.is_compiling() or not (torch.is_inference_mode_enabled() and x.is_cpu):
        return products.linear(x, weight, bias)
    if products.suits_onednn_in_one_piece(x, weight):  # It is faster still, at any number of rows.
        y = products.onednn_linear(x, weight)
        return y if bias is None else y.add_(bias)
    outputs, inputs = weight.shape
    rows, slabs = x.numel() // inputs, torch.get_num_threads()
    if rows > _FEW_ROWS or x.dtype != torch.float32 or outputs < slabs:
        return products.linear(x, weight, bias)
    columns, even = x.reshape(rows, inputs).T, outputs - outputs % slabs
    y = torch.bmm(weight[:even].view(slabs, -1, inputs), columns.expand(slabs, -1, -1))
    y = y.view(even, rows) if even == outputs else torch.cat([*y, weight[even:] @ columns])
    y = y.T.contiguous().view(*x.shape[:-1], outputs)
    return y if bias is None else y.add_(bias)
