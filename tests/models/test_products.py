from functools import partial

import pytest
import torch

from bytelatent.models.ops import products
from bytelatent.models.ops.grouped import grouped_linear
from tests.helpers import assert_same_training, debug_config, losses_and_gradients

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
WIDE = "model.dim=192 model.n_layers=2 model.vocab_size=300 model.ffn_bias=true eval=none"


@pytest.mark.parametrize(("rows", "most"), [(0, 2**25), (5, 2**25), (70, 2**25), (70, 1)])
def test_onednn_gives_the_product_and_its_gradients(rows, most, monkeypatch):
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(products, "_MOST_WEIGHTS", most)
    monkeypatch.setattr(products, "_SLAB", 64)
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, incoming = (
        torch.randn(shape, generator=generator).requires_grad_()
        for shape in ((rows, 2, 200), (170, 200), (170,), (2, rows, 170))
    )
    outcomes = []
    for linear in (products.linear, torch.nn.functional.linear):
        y = linear(x.transpose(0, 1), weight, bias)
        outcomes.append([y, *torch.autograd.grad(y, (x, weight, bias), incoming)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=1e-4)
    left, right = (each.detach().flatten(0, 1) for each in (incoming, x.transpose(0, 1)))
    twice = products.outer(left, right, products.outer(left, right))
    torch.testing.assert_close(twice, 2 * left.T @ right, rtol=0, atol=1e-4)


def test_onednn_gives_each_group_its_product(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(s, generator=generator) for s in ((600, 200), (4, 172, 200)))
    ends, outcomes = torch.tensor([301, 301, 310, 590], dtype=torch.int32), []
    for is_faster in (True, False):
        monkeypatch.setattr(products, "ONEDNN_IS_FASTER", is_faster)
        y = grouped_linear(x.requires_grad_(), weight.requires_grad_(), ends)
        outcomes.append([y, *torch.autograd.grad(y, (x, weight), y.detach().sign())])
    torch.testing.assert_close(*outcomes, rtol=0, atol=1e-4)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_training_through_onednn_is_the_same(is_compiled, tmp_path, monkeypatch):
    def trained(name, *more):
        monkeypatch.setattr(products, "ONEDNN_IS_FASTER", name == "onednn")
        return losses_and_gradients(debug_config(tmp_path / name, *WIDE.split(), *more), 3)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))
    expected = trained("blas")
    saving = f"distributed={{selective_activation_checkpointing:true,compile:{is_compiled}}}"
    with torch.profiler.profile(acc_events=True) as profile:
        actual = trained("onednn", saving)
    assert {"bytelatent::linear", "bytelatent::outer"} <= {e.key for e in profile.key_averages()}
    assert_same_training(actual, expected)
