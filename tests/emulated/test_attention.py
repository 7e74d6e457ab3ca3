"""Which attention kernel runs in training, and that it runs at all."""

import sys
from itertools import product

import pytest
import torch

import bytelatent as bl
from bytelatent.core.errors import UserError
from bytelatent.core.masks import MaskSpec
from bytelatent.models.config import ModelConfig
from bytelatent.models.ops import kernels
from bytelatent.models.ops.kernels import xformers
from bytelatent.parallel.ring import Ring
from tests.helpers import debug_config

pytestmark = pytest.mark.emulated

DTYPES = [torch.bfloat16, torch.float32]
RUN = ["distributed.model_dtype=bf16", "data.load_async=false", "logging.freq=100", "eval=none"]


def rows(length=256, documents=False, window=None):
    places = torch.arange(length, device="cuda").repeat(2, 1)
    return MaskSpec(places, places // 100 if documents else None, window=window)


def attend_both_ways(attend, width=64, dtype=torch.bfloat16, length=256):
    inputs = [
        torch.empty(2, length, heads, width, device="cuda", dtype=dtype, requires_grad=True)
        for heads in (4, 2, 2)
    ]
    output = attend(*inputs)
    assert output.shape == inputs[0].shape
    torch.autograd.grad(output, inputs, torch.empty_like(output))


@pytest.fixture(params=[False, True], ids=["", "deterministic"])
def either_mode(request):
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("backend", ["sdpa", "cudnn", "flash"])
def test_grouped_queries_never_reach_the_math_kernel(backend, gpu, either_mode):
    slopes, config = torch.ones(4, device="cuda"), ModelConfig(attn_impl=backend)
    cases = product(DTYPES, [6, 64, 150, 256, 512], ["causal", "masked", "alibi"], [0.0, 0.1])
    for case in cases:
        dtype, width, mask, dropout = case
        scores = kernels.Scores(0.1, None, slopes if mask == "alibi" else None, dropout)
        with gpu.watch() as seen:
            attend = kernels.lower(rows(77, documents=mask == "masked"), scores, config)
            attend_both_ways(attend, width, dtype, 77)
        assert seen.attention and "math" not in seen.attention, case


def test_rows_of_many_lengths_build_no_plans(gpu):
    with gpu.watch() as seen:
        for length in (40, 48, 56):
            attend = kernels.lower(rows(length), kernels.Scores(0.1), ModelConfig())
            attend_both_ways(attend, length=length)
    assert (seen.cudnn_plans, set(seen.attention)) == (0, {"flash"})


@pytest.mark.parametrize(("width", "dtype"), [(512, torch.bfloat16), (150, torch.float32)])
def test_flex_attention_caps_heads_of_any_width_whatever_was_asked_for(width, dtype, gpu):
    scores, config = kernels.Scores(0.1, softcap=30.0), ModelConfig(attn_impl="sdpa")
    with gpu.watch() as seen:
        attend_both_ways(kernels.lower(rows(documents=True), scores, config), width, dtype)
    assert set(seen.attention) == {"flex"} and not seen.matmuls


def test_ring_attention_is_fused_and_does_not_wait(gpu):
    gpu.join(ranks=2, rank=1)

    def step():
        spec, group = rows(1024, documents=True), torch.distributed.group.WORLD
        ring = Ring.lower(spec, kernels.Scores(0.1), ModelConfig(attn_impl="sdpa"), group)
        attend_both_ways(ring, length=512)

    step()
    with gpu.watch() as seen:
        step()
    assert set(seen.attention) == {"flex"} and not seen.matmuls
    assert (seen.compilations, seen.host_syncs) == (0, 0)


def test_auto_takes_cudnn_for_plain_causal_attention(gpu, tmp_path):
    with bl.Trainer(debug_config(tmp_path, *RUN, "data.doc_masking=false")) as trainer:
        trainer.step()
        with gpu.watch() as seen:
            trainer._loop.update()
    assert (set(seen.attention), seen.cudnn_plans) == ({"cudnn"}, 0)


def test_xformers_takes_any_precision_width_and_window(gpu, either_mode):
    for case in product(DTYPES, [6, 64, 512], [None, 50], [0.0, 0.1]):
        dtype, width, window, dropout = case
        attend = kernels.Xformers.lower(rows(window=window), kernels.Scores(0.1, dropout=dropout))
        with gpu.watch() as seen:
            attend_both_ways(attend, width, dtype)
        assert set(seen.attention) in ({"flash"}, {"efficient"}), case


def test_xformers_trains_compiled_on_new_documents_without_a_wait(gpu, tmp_path):
    settings = ["model.attn_impl=xformers", "data.doc_masking=true", "distributed.compile=true"]
    with bl.Trainer(debug_config(tmp_path, *RUN, *settings, "data.seq_len=512")) as trainer:
        trainer.step()
        with gpu.watch() as seen:
            for _ in range(3):
                trainer._loop.update()
    assert (set(seen.attention), seen.compilations, seen.host_syncs) == ({"flash"}, 0, 0)


def test_an_xformers_that_cannot_attend_is_refused_before_training(tmp_path, monkeypatch):
    config = debug_config(tmp_path, *RUN, "model.attn_impl=xformers")
    monkeypatch.setattr(xformers._library().common, "_built_with_cuda", False)
    with pytest.raises(UserError, match=r"cannot attend with heads of .* model\.attn_impl=auto"):
        bl.Trainer(config)
    xformers._library.cache_clear()
    monkeypatch.setitem(sys.modules, "xformers.ops", None)
    with pytest.raises(UserError, match=r"fails to import.* Install 'xformers"):
        bl.Trainer(config)
