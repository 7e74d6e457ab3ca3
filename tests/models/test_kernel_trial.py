"""A Triton kernel gives way to the plain form, saying why, unless it is right and no slower."""

import pytest
import torch

from bytelatent.models.ops import kernel_trial

EXPECTED = torch.linspace(-1, 1, 64)


def plain():
    return [EXPECTED]


def broken():
    raise ImportError("No module named 'triton'")


@pytest.mark.parametrize(
    ("kernel", "milliseconds", "fault"),
    [
        (lambda: [EXPECTED + 1e-7], 0.5, None),
        (lambda: [EXPECTED + 1e-7], 1.01, None),
        (lambda: [EXPECTED + 1e-7], 1.1, "takes 1.10 times as long"),
        (lambda: [EXPECTED * 1.001], 0.5, "differ from the plain form's by 0.1%"),
        (lambda: [EXPECTED.where(EXPECTED < 1, torch.nan)], 0.5, "differ"),
        (broken, 0.5, "No module named 'triton'"),
    ],
)
def test_a_kernel_must_be_right_and_no_slower(kernel, milliseconds, fault, monkeypatch):
    monkeypatch.setattr(kernel_trial, "milliseconds", {kernel: milliseconds, plain: 1.0}.get)
    found = kernel_trial.find_fault(kernel, plain, is_timed=True)
    assert fault in found if fault else found is None


def test_a_deterministic_run_chooses_by_no_timing(monkeypatch):
    monkeypatch.setattr(kernel_trial, "milliseconds", lambda work: 1.0 if work is plain else 2.0)
    assert kernel_trial.find_fault(lambda: [EXPECTED], plain, is_timed=False) is None
