"""The way a GPU decodes and scores, against the plain way.

On a CPU, plain attention stands in for the two CUDA kernels. The cases marked `gpu` run them.
"""

from functools import cache

import pytest
import torch

from bytelatent.core.masks import MaskSpec
from bytelatent.generation import decoding, denoising, speculation
from bytelatent.generation.config import Sampling
from bytelatent.generation.rows import DecodingOptions
from bytelatent.models.caches import slot_cache
from bytelatent.models.ops import kernels
from tests.generation.gpu_path import take_the_gpu_path
from tests.generation.models import KINDS, small_model

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

PROMPTS = [[5], [9, 8, 7, 6, 5, 4, 3], [7, 7, 9]]


def generate(model, prompts=PROMPTS, lengths=(12, 3, 8)):
    """Each row's tokens, and their log-probabilities or the logits of each canvas."""
    rows, scores = [[] for _ in prompts], [[] for _ in prompts]
    sampling = Sampling(temperature=1.0, max_new_tokens=max(lengths))
    sample, predict = decoding.decode, denoising._Canvas._predict
    if model.config.diffusion:
        sample = denoising.denoise
        sampling = Sampling(max_new_tokens=max(lengths), denoising={"steps": 2})

    def noting_prediction(canvas, head, hidden, temperature):
        scores.append(head.logits(hidden).cpu())
        return predict(canvas, head, hidden, temperature)

    def is_finished(row):
        return len(rows[row]) == lengths[row]

    options = DecodingOptions(on_log_prob=lambda row, score: scores[row].append(score))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(denoising._Canvas, "_predict", noting_prediction)
        for step in sample(
            model, prompts, sampling, range(len(prompts)), is_finished, options=options
        ):
            for row, token in step.items():
                rows[row].append(token)
    return rows, scores


@cache
def expected(kind):
    return generate(small_model(kind))


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_slots_give_the_scores_and_samples_that_masks_do(kind, kernel, monkeypatch):
    plain, model = expected(kind), small_model(kind)
    if kernel == "efficient" and kind in ("alibi", "soft-capping", "sinks", "capped diffusion"):
        plain = generate(model, PROMPTS[1:2], [5])  # both are FlexAttention's, so try a lone row
        take_the_gpu_path(monkeypatch, kernel)
        assert_same(generate(model, PROMPTS[1:2], [5]), plain)
    else:
        take_the_gpu_path(monkeypatch, kernel)
        assert_same(generate(model), plain)


@pytest.mark.parametrize("kind", ["windows", "sinks", "hybrid", "latent attention and experts"])
def test_slots_take_back_rejected_drafts(kind, monkeypatch):
    model, sampling = (
        small_model(kind, mtp={"depth": 2}),
        Sampling(temperature=3, max_new_tokens=12),
    )

    def steps():
        return list(speculation.decode_speculatively(model, PROMPTS, sampling, range(3), {}.get))

    plain = steps()
    assert {len(step) for step in plain} > {3}, "The rows are to accept different numbers."
    take_the_gpu_path(monkeypatch, "flash")
    assert steps() == plain


def test_a_traced_block_stores_and_attends_in_each_layers_own_cache(monkeypatch):
    plain = expected("windows")
    take_the_gpu_path(monkeypatch, "flash", traces=True)
    model = small_model("windows")
    assert_same(generate(model), plain)
    assert "forward" not in vars(model.blocks[0])


def test_running_ahead_feeds_no_token_beyond_the_context(monkeypatch):
    model = small_model("learned positions", max_seqlen=10)
    plain = generate(model, lengths=(10, 4, 8))  # each ends where its context does
    take_the_gpu_path(monkeypatch, "flash")
    assert_same(generate(model, lengths=(10, 4, 8)), plain)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["windows", "soft-capping", "latent attention and experts"])
def test_a_gpu_gives_the_logits_and_samples_of_a_cpu(kind):
    assert_same(generate(small_model(kind, "cuda")), expected(kind))


@pytest.mark.gpu
def test_flash_reads_the_slots_that_the_padded_cache_does():
    outputs = []
    for device in ("cpu", "cuda"):
        config = small_model("windows").config
        cache = slot_cache.new_stack_cache(config, [0, 290, 40], 320, torch.device(device))
        generator, dtype = torch.Generator().manual_seed(0), torch.bfloat16
        for length in (300, 1, 4, 1):
            cache.advance(length)
            inputs = [torch.randn(3, length, n, 64, generator=generator) for n in (8, 2, 2)]
            for layer, window in enumerate([None, 100]):
                attend = cache.attend(layer, window, kernels.Scores(0.125))
                outputs.append(attend(*(each.to(device, dtype) for each in inputs)).cpu())
    half = len(outputs) // 2
    torch.testing.assert_close(outputs[half:], outputs[:half], rtol=0, atol=0.05)


def visited_keys(attend):
    """[rows, queries, keys]: those in the blocks that FlexAttention's fused kernel would visit."""
    counts, indices = attend.blocks
    is_listed = torch.arange(indices.shape[-1]) < counts[..., None]
    blocks = torch.zeros_like(indices).scatter_add(-1, indices.long(), is_listed.int())[:, 0]
    assert blocks.max() == 1
    queries = attend.ranges.own.shape[1]
    return blocks.bool().repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :queries]


@pytest.mark.parametrize("length", [20, 330])
@pytest.mark.parametrize("narrowing", ["none", "documents", "branches"])
@pytest.mark.parametrize("window", [None, 9])
def test_flex_over_ranges_matches_a_dense_mask(length, narrowing, window):
    torch.manual_seed(0)
    places = torch.arange(length).expand(2, -1)
    branches = places * 3 // length
    spec = {
        "none": MaskSpec(places, window=window),
        "documents": MaskSpec(places, (places + torch.tensor([[0], [3]])) // 150, window=window),
        "branches": MaskSpec(places - 6 * (branches == 2), None, branches, window),
    }[narrowing]
    scores = kernels.Scores(0.3, 1.5, torch.rand(4))
    inputs = [torch.randn(2, length, heads, 8) for heads in (4, 2, 2)]
    attend = kernels.FlexRanges.lower(spec, scores, places.device)
    torch.testing.assert_close(attend(*inputs), kernels.Sdpa.lower(spec, scores)(*inputs))
    # Uncompiled, FlexAttention does not read the list of blocks.
    allowed = torch.block_diag(*spec.dense()[:, 0].expand(2, -1, -1))
    assert visited_keys(attend)[0, : 2 * length, : 2 * length][allowed].all()


def test_a_step_visits_only_the_blocks_of_its_rows_filled_slots():
    cache = slot_cache.SlotCache([0, 200], 4096, torch.device("cpu"))
    cache.advance(300)
    cache.advance(1)
    visited = visited_keys(cache.attend(0, None, kernels.Scores(1.0, softcap=5.0)).kernel)
    assert [row[0].nonzero().flatten().tolist() for row in visited] == [
        list(range(384)),
        list(range(4096 + 128, 4096 + 384)),
    ]
