import pytest
import torch

from bytelatent.core.errors import UserError
from bytelatent.core.masks import MaskSpec
from bytelatent.models.config import ModelConfig
from bytelatent.models.ops import kernels

LENGTH = 20
PLACES = torch.arange(LENGTH).expand(2, -1)
SEGMENTS = torch.tensor([[0] * 7 + [1] + [2] * 12, [0] * 20])
BRANCHES = torch.tensor([[0] * 8 + [1] * 6 + [2] * 6] * 2)
MASKS = {
    "causal": MaskSpec(PLACES),
    "window": MaskSpec(PLACES, window=4),
    "documents": MaskSpec(PLACES, SEGMENTS),
    "documents and window": MaskSpec(PLACES, SEGMENTS, window=4),
    "branches": MaskSpec(PLACES - 6 * (BRANCHES == 2), branch_ids=BRANCHES, window=9),
}


def reference_mask(spec):
    rows, length = spec.positions.shape
    mask = torch.zeros(rows, length, length, dtype=torch.bool)
    for row in range(rows):
        for query in range(length):
            keys = list(range(query + 1))
            if spec.segment_ids is not None:
                keys = [k for k in keys if spec.segment_ids[row, k] == spec.segment_ids[row, query]]
            if spec.branch_ids is not None:
                keys = [
                    k for k in keys if spec.branch_ids[row, k] in (0, spec.branch_ids[row, query])
                ]
            mask[row, query, keys[-(spec.window or length) :]] = True
    return mask


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kernel", [kernels.Sdpa, kernels.Flex])
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(("cap", "slopes"), [(None, None), (1.5, None), (None, torch.rand(4))])
def test_kernels_match_the_dense_reference(kernel, name, cap, slopes):
    query, (key, value) = torch.randn(2, LENGTH, 4, 16), torch.randn(2, 2, LENGTH, 2, 16)
    scores = torch.einsum("rqhd,rkhd->rhqk", query, key.repeat_interleave(2, 2)) * 0.3
    if cap:
        scores = cap * (scores / cap).tanh()
    if slopes is not None:
        scores = scores + slopes[:, None, None] * MASKS[name].positions[:, None, None]
    shares = scores.masked_fill(~reference_mask(MASKS[name])[:, None], -torch.inf).softmax(-1)
    expected = torch.einsum("rhqk,rkhd->rqhd", shares, value.repeat_interleave(2, 2))
    attend = kernel.lower(MASKS[name], kernels.Scores(0.3, cap, slopes))
    torch.testing.assert_close(attend(query, key, value), expected)


@pytest.mark.parametrize("name", [name for name in MASKS if name != "branches"])
def test_xformers_bias_matches_the_dense_reference(name):
    bias = kernels.Xformers.lower(MASKS[name], kernels.Scores(1)).bias.materialize(
        (2 * LENGTH, 2 * LENGTH)
    )
    assert torch.equal(bias == 0, torch.block_diag(*reference_mask(MASKS[name])))


@pytest.mark.parametrize("backend", ["flex_attention", "xformers"])
def test_gpu_kernels_are_refused_for_training_on_a_cpu(backend):
    with pytest.raises(UserError, match="needs a GPU"):
        kernels.check_trainable(backend, torch.device("cpu"))


@pytest.mark.parametrize("kind", ["documents", "window", "branches", "alibi"])
def test_tiles_match_one_dense_mask_forward_and_backward(kind):
    torch.manual_seed(0)
    places = torch.arange(600).expand(2, -1)
    segments = torch.bucketize(places + torch.tensor([[0], [7]]), torch.tensor([3, 20, 150, 580]))
    spec = MaskSpec(
        places,
        segments,
        branch_ids=places // 90 % 3 if kind == "branches" else None,
        window=70 if kind == "window" else None,
    )
    scores = kernels.Scores(0.3, slopes=torch.rand(4) if kind == "alibi" else None)
    inputs = [torch.randn(2, 600, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    tiled = kernels.lower(spec, scores, ModelConfig())
    outputs = [attend(*inputs) for attend in (tiled, kernels.Sdpa.lower(spec, scores))]
    torch.testing.assert_close(*[(x, *torch.autograd.grad(x.sin().sum(), inputs)) for x in outputs])
    _, first_keys, starts, stops, _ = tiled.table.T
    assert ((stops - starts) * (stops - first_keys)).sum() < 0.6 * 2 * 600**2


@pytest.mark.parametrize("length", [256, 600])
def test_a_short_causal_row_is_tiled_too_and_skips_much_of_the_square(length):
    torch.manual_seed(0)
    spec, scores = MaskSpec(torch.arange(length).expand(3, -1)), kernels.Scores(0.3)
    inputs = [torch.randn(3, length, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    tiled = kernels.lower(spec, scores, ModelConfig())
    outputs = [attend(*inputs) for attend in (tiled, kernels.Sdpa.lower(spec, scores))]
    torch.testing.assert_close(*[(x, *torch.autograd.grad(x.sin().sum(), inputs)) for x in outputs])
    _, first_keys, starts, stops, _ = tiled.table.T
    assert ((stops - starts) * (stops - first_keys)).sum() <= length * (length + 128) / 2
