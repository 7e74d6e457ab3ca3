"""A Triton kernel gives way to the plain form, saying why, unless it is right and no slower."""

import pytest
import torch

from bytelatent.models import kernel_trial

EXPECTED = torch.linspace(-1, 1, 64)


def plain():
    return EXPECTED


def broken():
    raise ImportError("No module named 'triton'")


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(kernel_trial.logger, "warning", lambda text, *a: messages.append(text % a))
    return messages


@pytest.mark.parametrize(
    ("kernel", "milliseconds", "objection"),
    [
        (lambda: EXPECTED + 1e-7, 0.5, None),
        (lambda: EXPECTED + 1e-7, 1.5, "is slower"),
        (lambda: EXPECTED * 1.001, 0.5, "gives other values"),
        (lambda: EXPECTED.where(EXPECTED < 1, torch.nan), 0.5, "gives other values"),
        (broken, 0.5, "No module named 'triton'"),
    ],
)
def test_the_verdict(kernel, milliseconds, objection, warnings, monkeypatch):
    monkeypatch.setattr(kernel_trial, "_milliseconds", {kernel: milliseconds, plain: 1.0}.get)
    assert kernel_trial.passes_trial("sums", kernel, plain) == (objection is None)
    assert [objection in message for message in warnings] == [True] * (objection is not None)


def test_a_deterministic_run_chooses_by_no_timing(monkeypatch):
    monkeypatch.setattr(kernel_trial, "_milliseconds", lambda work: 1.0 if work is plain else 2.0)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert kernel_trial.passes_trial("sums", EXPECTED.clone, plain)
