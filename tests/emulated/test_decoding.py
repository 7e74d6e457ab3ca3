"""Decoding and scoring build no plan, compile only at first, and seldom wait for the GPU."""

import logging

import pytest
import torch

from bytelatent.emulation.events import take_events
from bytelatent.generation.config import Sampling
from bytelatent.generation.decoding import decode
from bytelatent.generation.denoising import denoise
from bytelatent.generation.rows import DecodingOptions
from bytelatent.generation.scoring import Request, score
from bytelatent.generation.speculation import decode_speculatively
from bytelatent.system import compilers
from tests.generation.models import KINDS, small_model

pytestmark = pytest.mark.emulated

# Compiling takes seconds for each kind, so those that add no new graph or kernel go without it.
COMPILED = ["windows", "soft-capping", "latent attention and experts"]
NEED_A_COMPILER = ["alibi", "capped diffusion", "sinks"]


def on_gpu(kind, dtype=torch.bfloat16):
    return small_model(kind, "cuda", dtype)


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    compilers.compiles_for_gpu.cache_clear()
    yield
    compilers.compiles_for_gpu.cache_clear()


def generate(model, prompt_lengths, tokens):
    """The rows finish one after the other. Returns the number of steps."""
    prompts, steps = [[5] * length for length in prompt_lengths], 0
    sampling = Sampling(max_new_tokens=tokens, temperature=1.0, denoising={"steps": 2})
    sample = denoise if model.config.diffusion else decode

    def is_finished(row):
        return steps + row >= tokens

    for _ in sample(model, prompts, sampling, range(len(prompts)), is_finished):
        steps += 1
    return steps


LATER_CALLS = [([1], 3), ([300, 2, 140, 9], 8), ([17] * 16, 4)]


def later_calls(model):
    for lengths, tokens in LATER_CALLS:
        generate(model, lengths, tokens)


def come_and_go(model):
    """30 rows of ragged lengths take turns in 12 places. Returns each pass's shape."""
    shots = list(range(10, 40))
    prompts = [[*shots, *[50 + row // 3] * (1 + row // 3)] for row in range(30)]
    options = DecodingOptions(max_tokens=12 * 80, limits=[40 - 7 * row % 33 for row in range(30)])
    sampling, shapes = Sampling(max_new_tokens=40, temperature=1.0, draw="race", top_p=0.9), []
    with model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
        steps = list(decode(model, prompts, sampling, range(30), {}.get, options=options))
    assert [sum(row in step for step in steps) for row in range(30)] == options.limits
    return shapes


@pytest.mark.parametrize("kind", COMPILED)
def test_decoding_compiles_only_for_its_first_tokens(kind, gpu):
    model = on_gpu(kind)
    with gpu.watch() as first:
        generate(model, [3], 2)
    # One graph for all layers, and FlexAttention's two: for prompts, and for steps.
    assert first.compilations == (3 if kind == "soft-capping" else 1)
    with gpu.watch() as later:
        later_calls(model)
    assert (later.compilations, first.cudnn_plans, later.cudnn_plans) == (0, 0, 0)
    assert set(later.attention) == {"flex" if kind == "soft-capping" else "flash"}
    assert (later.host_syncs, later.sync_sites) == (len(LATER_CALLS), {})


@pytest.mark.parametrize("kind", ["windows", "soft-capping", "hybrid"])
def test_rows_that_come_and_go_compile_nothing_and_wait_once_in_eight_tokens(kind, gpu):
    model = on_gpu(kind)
    generate(model, [3], 2)
    with gpu.watch() as seen:
        shapes = come_and_go(model)
    steps = [rows for rows, length in shapes if length == 1]
    assert len(shapes) - len(steps) > 2, "Later rows are to be read while others are running."
    assert (seen.compilations, seen.cudnn_plans, seen.sync_sites) == (0, 0, {})
    assert seen.host_syncs <= len(steps) / 8
    assert set(steps) <= {2, 8, 12}


def test_each_step_launches_the_same_kernels_as_a_cuda_graph_would(gpu):
    model, passes = on_gpu("windows"), []
    generate(model, [3], 2)
    model.register_forward_pre_hook(lambda *_: passes.append(take_events()))
    with gpu.watch():
        generate(model, [3, 20, 9], 12)
    launches = [[event for event in events if event.is_launch] for events in passes[2:]]
    assert len(launches) > 8 and launches[0] and all(each == launches[0] for each in launches)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in COMPILED + NEED_A_COMPILER])
def test_every_kind_of_model_waits_only_where_it_must(kind, gpu, no_compiler):
    model = on_gpu(kind)
    with gpu.computing(floats=False), gpu.watch() as seen:
        steps = generate(model, [7, 2, 4], 8)
    assert seen.cudnn_plans == 0 and set(seen.attention) == {"flash"}
    # A BLT asks whether a patch has ended. Each of two canvases has two passes, and is then read.
    # LongRoPE reads a row again once it has grown long.
    waits = {"blt": 2 * steps, "diffusion": 2 * (2 + 1), "longrope": 2}
    assert seen.host_syncs == waits.get(kind, 1)


def test_sinks_and_drafts_compile_only_at_first_and_wait_once_for_each_pass(gpu):
    model = small_model("sinks", "cuda", torch.bfloat16, mtp={"depth": 1})
    sampling = Sampling(max_new_tokens=5)

    def steps(lengths):
        prompts = [[5] * length for length in lengths]
        return len(list(decode_speculatively(model, prompts, sampling, lengths, {}.get)))

    with gpu.computing(floats=False):
        steps([3, 9])
        with gpu.watch() as later:
            count = steps([40, 2, 7])
    assert later.compilations == 0 and set(later.attention) == {"flex"}
    assert 0 < later.host_syncs <= count


def test_fp32_decodes_with_the_memory_efficient_kernel(gpu, no_compiler):
    with gpu.watch() as seen:
        later_calls(on_gpu("windows", torch.float32))
    assert set(seen.attention) == {"efficient"}


def test_without_a_compiler_decoding_says_so_and_builds_no_plan(gpu, no_compiler, caplog):
    with caplog.at_level(logging.WARNING), gpu.computing(floats=False), gpu.watch() as seen:
        generate(on_gpu("alibi"), [7, 2], 4)
    assert caplog.text.count("Decoding runs uncompiled") == 1
    assert (seen.compilations, seen.cudnn_plans, set(seen.attention)) == (0, 0, {"efficient"})


def test_scoring_rows_of_any_length_compiles_once_and_builds_no_plan(gpu):
    model = on_gpu("windows")

    def score_all(lengths, endings):
        requests = [Request([n] * n, ending) for n in lengths for ending in endings]
        score(model, requests, max_tokens=512)

    with gpu.watch() as plain:
        score_all([3, 50, 200], [[4, 5]])
    assert (plain.compilations, plain.cudnn_plans, set(plain.attention)) == (0, 0, {"flash"})
    with gpu.watch() as branched:
        for lengths in ([5], [250], [120, 121, 122, 123], [9, 30], [250, 251]):
            score_all(lengths, [[4, 5, 6], [7, 8, 9]])
    assert (branched.compilations, branched.cudnn_plans) == (1, 0)
    assert set(branched.attention) == {"flex"}
