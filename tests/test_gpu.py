"""What only CUDA can show. `on_ranks` puts even one GPU through FSDP and NCCL."""

import pytest
import torch

import bytelatent as bl
from bytelatent.core.masks import MaskSpec
from bytelatent.models.ops import kernels
from bytelatent.system.gpus import is_emulated
from scripts.gpu.pytest_plugin import VALUES_NOT_CHECKED
from tests.helpers import column, debug_config, fit, losses_and_gradients, on_ranks
from tests.parallel.layouts import assert_all_match_one_process

pytestmark = pytest.mark.gpu
RANKS = min(2, torch.cuda.device_count())
SHAPE = ["model.dim=256", "data.seq_len=256", "eval=none"]


def go_on_only_with_real_values():
    """On the emulated GPU a test shows that its code runs. Comparing there would prove nothing."""
    if is_emulated():
        pytest.skip(VALUES_NOT_CHECKED)


def assert_close_training(actual, expected, tolerance):
    go_on_only_with_real_values()
    torch.testing.assert_close(actual[0][:, 0], expected[0][:, 0], rtol=0, atol=tolerance)
    for name, gradient in expected[1].items():
        assert (actual[1][name] - gradient).norm() < tolerance * gradient.norm(), name


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    config = debug_config(tmp_path_factory.mktemp("plain"), *SHAPE, "model.attn_impl=sdpa")
    return losses_and_gradients(config, steps=4)


def test_fsdp_over_nccl_matches_one_plain_process(plain, tmp_path):
    config = debug_config(tmp_path, *SHAPE, "model.attn_impl=sdpa")
    assert_close_training(on_ranks(RANKS, losses_and_gradients, config, 4)[0], plain, 1e-4)


def test_compiled_bf16_with_flex_attention_and_recomputation_stays_near_fp32(plain, tmp_path):
    settings = "distributed={compile:true,model_dtype:bf16,selective_activation_checkpointing:true}"
    config = debug_config(tmp_path, *SHAPE, settings)
    assert_close_training(on_ranks(RANKS, losses_and_gradients, config, 4)[0], plain, 0.05)


def test_mixers_sinks_and_further_tokens_in_compiled_bf16_stay_near_fp32(tmp_path):
    """With flash-linear-attention's kernels, if it is installed."""
    settings = [*SHAPE, "model.mixers=[gated_deltanet,mamba2,hawk,attention]", "model.mtp.depth=1"]
    settings += ["model.attention_sinks=true"]
    fp32 = debug_config(tmp_path / "fp32", *settings, "distributed.deterministic=true")
    bf16 = debug_config(tmp_path / "bf16", *settings, "distributed={compile:true,model_dtype:bf16}")
    found, expected = (on_ranks(1, losses_and_gradients, each, 2)[0] for each in (bf16, fp32))
    assert_close_training(found, expected, 0.1)


def test_offloading_changes_nothing(plain, tmp_path):
    settings = "distributed={offload_activations:true,offload_optimizer:true}"
    config = debug_config(tmp_path, *SHAPE, "model.attn_impl=sdpa", settings)
    assert_close_training(on_ranks(RANKS, losses_and_gradients, config, 4)[0], plain, 1e-4)


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
@pytest.mark.parametrize("layout", ["tp_size:2", "cp_size:2", "cp_size:2,ulysses_size:1"])
def test_splitting_a_pass_over_nccl_matches_one_plain_process(layout, plain, tmp_path):
    config = debug_config(tmp_path, *SHAPE, f"distributed={{{layout}}}")
    assert_close_training(on_ranks(2, losses_and_gradients, config, 4)[0], plain, 1e-3)


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
def test_pipelines_over_nccl_match_one_plain_process(tmp_path):
    schedules = ["1f1b", "interleaved_1f1b", "dual_pipe_v"]
    cases = [("tied_llama", f"pp_size=2 pp_schedule={name}") for name in schedules]
    assert_all_match_one_process(2, cases, tmp_path)


def shared_logits(folder, layout):
    return bl.load(folder, dtype="fp32", **layout).logits([[1, 2, 3]]).cpu()


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
@pytest.mark.parametrize("layout", [{"tp_size": 2}, {"fsdp_type": "full_shard"}])
def test_sharded_inference_over_nccl_gives_the_same_logits(layout, finished_run):
    actual = on_ranks(2, shared_logits, finished_run.path, layout)[0]
    torch.testing.assert_close(actual, shared_logits(finished_run.path, {}), rtol=0, atol=1e-4)


def test_attention_to_a_part_of_the_keys_is_the_same_in_flex_attention():
    places = torch.arange(512, device="cuda").expand(2, -1).contiguous()
    spec = MaskSpec(places, places // 200, part=(places[0, 256:], places[0, 128:384]))
    inputs = [torch.randn(2, 256, 4, 64, device="cuda") for _ in range(3)]
    flex, sdpa = (
        kernel.lower(spec, kernels.Scores(0.125)).to_part(*inputs)
        for kernel in (kernels.Flex, kernels.Sdpa)
    )
    weighted = [output * log_total.exp() for output, log_total in (flex, sdpa)]
    go_on_only_with_real_values()
    torch.testing.assert_close(*weighted, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("kernel", [kernels.Flex, kernels.Xformers])
def test_masked_kernels_match_sdpa_forward_and_backward(kernel):
    if kernel is kernels.Xformers:
        pytest.importorskip("xformers")
    places = torch.arange(256, device="cuda").expand(2, -1).contiguous()
    spec = MaskSpec(places, places // 100, window=60)
    inputs = [
        torch.randn(2, 256, heads, 64, device="cuda", requires_grad=True) for heads in (4, 2, 2)
    ]
    outputs = [each.lower(spec, kernels.Scores(0.125))(*inputs) for each in (kernel, kernels.Sdpa)]
    results = [(out, *torch.autograd.grad(out.square().sum(), inputs)) for out in outputs]
    go_on_only_with_real_values()
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_deterministic_kernels_resume_bit_for_bit(tmp_path):
    settings = [
        "distributed={deterministic:true,model_dtype:bf16}",
        "model.attn_impl=sdpa",
        "steps=8",
    ]
    on_ranks(RANKS, fit, debug_config(tmp_path / "unbroken", *settings))
    for _ in range(2):
        on_ranks(RANKS, fit, debug_config(tmp_path / "resumed", *settings, "stop.every_steps=4"))
    go_on_only_with_real_values()
    assert column(tmp_path / "resumed") == column(tmp_path / "unbroken")


def test_profiles_and_an_asynchronous_evaluation_run_on_the_gpu(tmp_path):
    windows = "profiling={run:true,mem_warmup:0,profile_warmup:2}"
    settings = ["steps=5", "eval=embedded", "eval.harness.limit=4", "async_eval_gpus=1", windows]
    on_ranks(1, fit, debug_config(tmp_path, *settings))
    assert (tmp_path / "profiling/memory-steps1-2-rank0.pickle").stat().st_size > 0
    scores = bl.Run(tmp_path).evals["value"]
    assert len(scores) == 7
    go_on_only_with_real_values()
    assert scores.notna().all()


def steps_without_waiting(config):
    with bl.Trainer(config) as trainer:
        trainer.step(), trainer.step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer._loop.update()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return trainer.step()["loss"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_unlogged_step_never_waits_for_the_gpu(optimizer, plain, tmp_path):
    config = debug_config(tmp_path, *SHAPE, "logging.freq=100", f"optim.name={optimizer}")
    loss = on_ranks(RANKS, steps_without_waiting, config)[0]
    go_on_only_with_real_values()
    assert loss < plain[0][0, 0]


@pytest.mark.skipif(
    RANKS > 0 and torch.cuda.get_device_capability() < (8, 9), reason="needs float8"
)
def test_float8_stays_near_fp32(plain, tmp_path):
    settings = "distributed={compile:true,model_dtype:bf16,float8:tensorwise}"
    config = debug_config(tmp_path, *SHAPE, settings, "model.attn_impl=cudnn")
    assert_close_training(on_ranks(RANKS, losses_and_gradients, config, 4)[0], plain, 0.35)


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
def test_asynchronous_tp_stays_near_fp32(plain, tmp_path):
    settings = "distributed={compile:true,model_dtype:bf16,tp_size:2,async_tp:true}"
    config = debug_config(tmp_path, *SHAPE, settings)
    assert_close_training(on_ranks(2, losses_and_gradients, config, 4)[0], plain, 0.05)
