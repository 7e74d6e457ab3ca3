"""Each form of the grouped matmul, against one matmul for each row."""

import pytest
import torch

from bytelatent.models.ops import grouped


def assert_right_products(linear, outer, inputs, outputs, ends, rows, dtype=torch.float32):
    """Also for the transposed weight of a backward pass. Rows after the last group hold NaN."""
    generator = torch.Generator().manual_seed(0)
    x, gradient, weight = (
        torch.randn(shape, generator=generator).to(dtype)
        for shape in [(rows, inputs), (rows, outputs), (len(ends), outputs, inputs)]
    )
    ends = torch.tensor(ends, dtype=torch.int32)
    group_of_row = torch.searchsorted(ends, torch.arange(rows), right=True)
    belongs = (group_of_row[:, None] == torch.arange(len(ends))).float()  # [rows, groups]
    expected = [
        torch.einsum("rg,ri,goi->ro", belongs, x.float(), weight.float()),
        torch.einsum("rg,ro,goi->ri", belongs, gradient.float(), weight.float()),
        torch.einsum("rg,ro,ri->goi", belongs, gradient.float(), x.float()),
    ]
    x[ends[-1] :] = gradient[ends[-1] :] = torch.nan
    actual = [linear(x, weight, ends), linear(gradient, weight.mT, ends), outer(gradient, x, ends)]
    assert all(each.is_contiguous() for each in actual)
    tolerance = {"rtol": 1e-5, "atol": 1e-4} if dtype == torch.float32 else {}
    torch.testing.assert_close(actual, [each.to(dtype) for each in expected], **tolerance)


@pytest.mark.parametrize("form", ["plain", "padded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), [(16, 24), (13, 24), (16, 3), (1, 5)])
def test_any_widths_with_empty_groups_and_unrouted_rows(form, dtype, inputs, outputs):
    linear, outer = (getattr(grouped, f"_{form}_{name}") for name in ("linear", "outer"))
    assert_right_products(linear, outer, inputs, outputs, [0, 5, 5, 18], 21, dtype)


def test_a_kernel_that_fails_its_trial_is_not_tried_again(monkeypatch, caplog):
    calls = []

    def wrong(x, weight, ends):
        calls.append(len(x))
        return x.new_zeros(len(x), weight.shape[1])

    monkeypatch.setattr(grouped, "_CHOSEN", {})
    ends = torch.tensor([2, 6], dtype=torch.int32)
    for weight in (torch.zeros(2, 3, 5), torch.ones(2, 3, 5)):  # as an adapter starts, and goes on
        y = grouped._triton_or_plain(wrong, grouped._plain_linear, torch.ones(6, 5), weight, ends)
    assert calls == [6]
    assert "gives way to the plain form: its results differ" in caplog.text
    assert torch.equal(y, torch.full((6, 3), 5.0))
