"""Each file of examples/ gives one curve on any ranks, and resumes exactly."""

import shlex

import pytest
import torch

import bytelatent as bl
from tests.helpers import ROOT, column, debug_config, fit, on_ranks
from tests.plugins.files import EXAMPLES, SETTINGS, example

SHORT = ["steps=8", "eval=none", "data.load_async=false"]


def config_of(name, folder, *more):
    return debug_config(folder / name, *example(name), *SHORT, *more)


def curves(folder, name):
    names = ["loss", "weight_norm", "weight_drift"] if name == "weight_drift" else ["loss"]
    return torch.tensor([column(folder / name, each) for each in names], dtype=torch.float64)


def fit_each(configs):
    for config in configs:
        fit(config)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    fit_each(config_of(name, folder) for name in SETTINGS)
    return folder


@pytest.mark.parametrize("name", SETTINGS)
def test_an_example_is_short_and_its_command_is_right(name, monkeypatch):
    text = (EXAMPLES / f"{name}.py").read_text()
    assert len(text.splitlines()) < 60
    command = text.partition("python -m apps.train")[2].partition('"""')[0].replace("\\\\\n", "")
    monkeypatch.chdir(ROOT)
    assert bl.load_config(shlex.split(command)).plugins == [f"examples/{name}.py"]


@pytest.mark.parametrize("name", SETTINGS)
def test_an_example_learns_and_resumes_bit_for_bit(name, unbroken, tmp_path):
    for _ in range(2):
        fit(config_of(name, tmp_path, "stop.every_steps=4"))
    assert torch.equal(curves(tmp_path, name), curves(unbroken, name))
    assert column(tmp_path / name)[-1] < column(tmp_path / name)[0] - 0.5


def test_two_ranks_give_the_same_curves_and_one_goes_on_from_them(unbroken, tmp_path):
    configs = [config_of(name, tmp_path, "stop.every_steps=6") for name in SETTINGS]
    on_ranks(2, fit_each, configs)
    fit_each(configs)
    for name in SETTINGS:
        found, expected = curves(tmp_path, name), curves(unbroken, name)
        torch.testing.assert_close(found[0], expected[0], rtol=0, atol=1e-5)
        torch.testing.assert_close(found[1:], expected[1:], rtol=1e-5, atol=1e-5)


def test_the_mixer_generates_the_same_cached_and_uncached_alone_and_in_a_ragged_batch(unbroken):
    model = bl.load(unbroken / "gated_recurrence", plugins=[EXAMPLES / "gated_recurrence.py"])
    # After so few steps, only larger weights make a token depend on all that came before.
    for name, parameter in model._decoder.named_parameters():
        parameter.data *= 6 if ".mixer." in name else 1
    tokenizer, prompts = model._model.tokenizer, ["d", "import os, sys\nfor", "class A"]

    def uncached(prompt):
        tokens = model._model.encode_context(prompt)
        for _ in range(12):
            tokens.append(int(model.logits([tokens])[0, -1].argmax()))
        return tokenizer.decode(tokens[-12:])

    expected = [uncached(prompt) for prompt in prompts]
    assert len(set(expected)) == 3
    assert [model.generate([prompt], max_new_tokens=12)[0] for prompt in prompts] == expected
    assert model.generate(prompts, max_new_tokens=12) == expected
    # A row that ends early takes its state out of the batch.
    stop = next(letter for letter in expected[0][1:] if letter.isascii())
    cut = [text.partition(stop)[0] for text in expected]
    assert model.generate(prompts, max_new_tokens=12, stop=[stop]) == cut
