from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from bytelatent.models.head import VocabularyHead
from bytelatent.models.ops import chunked
from bytelatent.models.ops.cross_entropy import loss_for_compiler

VOCABULARY = 500


@pytest.fixture(autouse=True)
def chunks_of_16_rows(monkeypatch):
    monkeypatch.setitem(chunked.CHUNK_LOGITS, "cpu", 16 * VOCABULARY)


@pytest.fixture(autouse=True, params=["as on a CPU", "padded", "padded, for the compiler"])
def form(request, monkeypatch):
    """A GPU pads this vocabulary, and a compiled run there has another form of the loss."""
    if "padded" in request.param:
        monkeypatch.setitem(chunked.ALIGNMENT, "cpu", chunked.ALIGNMENT["cuda"])
        monkeypatch.setattr("bytelatent.models.head._ROWS_WORTH_ALIGNING", 0)
    if "compiler" in request.param:
        vocabulary = partial(chunked.Vocabulary, loss_kernel=loss_for_compiler)
        monkeypatch.setattr(chunked, "Vocabulary", vocabulary)


def head_of(weight, bias=None, softcap=None):
    return VocabularyHead(weight, bias, chunked.Vocabulary(len(weight), softcap))


def inputs(rows, scale=1.0):
    torch.manual_seed(0)
    hidden = (scale * torch.randn(rows, 8)).requires_grad_()
    weight = torch.randn(VOCABULARY, 8, requires_grad=True)
    return hidden, weight, torch.randint(VOCABULARY, (rows,)), torch.rand(rows)


def summed(head, hidden, targets, weights):
    return head.cross_entropy(hidden, targets, weights)


def per_token(head, hidden, targets, weights):
    return -(head.log_probs(hidden, targets) * weights).sum()


@pytest.mark.parametrize("loss", [summed, per_token])
@pytest.mark.parametrize(("rows", "scale"), [(0, 1), (1, 1), (101, 1), (101, 40)])
def test_loss_and_gradients_match_whole_logits(loss, rows, scale):
    hidden, weight, targets, weights = inputs(rows, scale)
    expected = (F.cross_entropy(hidden @ weight.T, targets, reduction="none") * weights).sum()
    actual = loss(head_of(weight), hidden, targets, weights)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(0.03 * each, (hidden, weight)) for each in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("loss", [summed, per_token])
def test_a_bias_and_a_cap_get_their_gradients(loss):
    hidden, weight, targets, weights = inputs(40)
    bias = torch.randn(VOCABULARY, requires_grad=True)
    logits = 2 * ((hidden @ weight.T + bias) / 2).tanh()
    expected = (F.cross_entropy(logits, targets, reduction="none") * weights).sum()
    actual = loss(head_of(weight, bias, 2.0), hidden, targets, weights)
    results = [(x, *torch.autograd.grad(x, (hidden, weight, bias))) for x in (actual, expected)]
    torch.testing.assert_close(*results)


def test_entropies_and_tempered_log_probs_match_a_categorical_distribution():
    hidden, weight, targets, weights = inputs(40)
    whole = torch.distributions.Categorical(logits=3 * (hidden @ weight.T / 3).tanh() / 0.7)
    results = [
        (
            log_probs,
            entropies,
            *torch.autograd.grad(weights @ (log_probs + 2 * entropies), [hidden, weight]),
        )
        for log_probs, entropies in [
            head_of(weight, softcap=3.0).log_probs_and_entropies(hidden, targets, 0.7),
            (whole.log_prob(targets), whole.entropy()),
        ]
    ]
    torch.testing.assert_close(*results)


def test_fp32_states_under_autocast_are_cast_like_any_matmuls():
    """As they come from CUDA's norms."""
    hidden, weight, targets, weights = inputs(40)
    with torch.autocast("cpu", torch.bfloat16):
        loss = summed(head_of(weight), hidden, targets, weights)
    loss.backward()
    expected = summed(head_of(weight), hidden, targets, weights)
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("loss", [summed, per_token])
def test_all_logits_are_never_held(loss):
    hidden, weight, targets, weights = inputs(160)
    saved = []
    keep = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with LargestTensor() as largest, keep:
        loss(head_of(weight), hidden, targets, weights).backward()
    assert largest.elements == 16 * len(chunked.aligned(weight, None)[0])
    assert all(tensor.shape[-1:] != (VOCABULARY,) for tensor in saved)
