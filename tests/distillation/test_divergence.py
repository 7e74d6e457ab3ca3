"""The head's divergence, on hidden states of its own."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from bytelatent.core.batch import SoftTargets
from bytelatent.models.head import VocabularyHead
from bytelatent.models.ops import chunked

POSITIONS, VOCABULARY, CHUNK = 50, 101, 8
# Our keywords, and TRL's beta.
DIVERGENCES = [({"kind": "forward_kl"}, 0.0), ({"kind": "reverse_kl"}, 1.0)]
DIVERGENCES += [({"kind": "jsd", "beta": beta}, beta) for beta in (0.5, 0.1)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(chunked.CHUNK_LOGITS, "cpu", CHUNK * VOCABULARY)


def operands(dim, seed, scale=0.5):
    """Hidden states, and a head's weight and bias."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(POSITIONS, dim), (VOCABULARY, dim), (VOCABULARY,)]
    return [scale * torch.randn(shape, generator=generator) for shape in shapes]


def mean_divergence(student, teacher, softcaps=(None, None), **options):
    hidden, weight, bias = student
    head = VocabularyHead(weight, bias, chunked.Vocabulary(VOCABULARY, softcaps[0]))
    targets = SoftTargets(*teacher, softcaps[1], VOCABULARY)
    return head.divergence(hidden, targets, torch.ones(POSITIONS), **options) / POSITIONS


@pytest.mark.parametrize(("options", "beta"), DIVERGENCES)
@pytest.mark.parametrize(("temperature", "softcaps"), [(1.0, (None, None)), (2.5, (3.0, 2.0))])
def test_the_loss_and_its_gradients_are_trls(options, beta, temperature, softcaps):
    student, teacher = [each.requires_grad_() for each in operands(6, 0)], operands(7, 1)
    expected, _, _ = _chunked_divergence_loss(
        student[0][None],
        teacher[0][None],
        student[1],
        teacher[1],
        torch.ones(1, POSITIONS),
        beta,
        student_lm_head_bias=student[2],
        teacher_lm_head_bias=teacher[2],
        student_final_logit_softcapping=softcaps[0],
        teacher_final_logit_softcapping=softcaps[1],
        temperature=temperature,
    )
    options = options | {"temperature": temperature}
    actual = mean_divergence(student, teacher, softcaps, **options)
    with torch.no_grad():
        assert mean_divergence(student, teacher, softcaps, **options) == actual
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)
    gradients = [torch.autograd.grad(loss, student) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(("options", "beta"), DIVERGENCES)
def test_probabilities_that_round_to_zero_leave_everything_finite(options, beta):
    student = [each.requires_grad_() for each in operands(6, 0, scale=10)]
    loss = mean_divergence(student, operands(7, 1, scale=10), **options)
    assert 0 < loss < float("inf")
    assert all(each.isfinite().all() for each in torch.autograd.grad(loss, student))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize(("options", "beta"), DIVERGENCES)
def test_no_tensor_is_larger_than_a_chunk_of_logits(options, beta):
    student, teacher = [each.requires_grad_() for each in operands(6, 0)], operands(7, 1)
    with LargestTensor() as largest:
        mean_divergence(student, teacher, **options).backward()
    assert largest.size == CHUNK * VOCABULARY
