"""What makes a step fast, as far as it shows without a clock."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.distributed import _symmetric_memory

import bytelatent as bl
from bytelatent.config.layouts import arrange
from bytelatent.core.masks import MaskSpec
from bytelatent.models.ops import kernels
from bytelatent.models.ops.fastest import time_kernels
from bytelatent.parallel.world import World
from bytelatent.planning.memory import _saved_by_block
from bytelatent.run.attention_choice import fastest_by_window
from bytelatent.run.setting import setting_of
from tests.helpers import (
    debug_arguments,
    debug_config,
    losses_and_gradients,
    on_ranks,
    random_decoder,
    run_app,
)
from tests.parallel.layouts import config_of


@pytest.mark.parametrize(
    "model",
    ["llama", *(pytest.param(m, marks=pytest.mark.slow) for m in ("gemma2", "bloom", "deepseek"))],
)
def test_a_block_is_one_graph_that_no_later_batch_compiles_again(model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    long_rows = "data.seq_len=256 data.global_batch_size=2 model.max_seqlen=256"
    with bl.Trainer(config_of(tmp_path, model, f"compile=true {long_rows}")) as trainer:
        losses = [trainer.step()["loss"]]
        with torch.compiler.set_stance("fail_on_recompile"):
            losses += [trainer.step()["loss"] for _ in range(5)]
    torch.compiler.reset()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("moe", ["null", "{n_experts:8,top_k:2,expert_dim:96}"])
def test_a_compiled_block_keeps_what_the_planner_counts(moe, tmp_path, monkeypatch):
    backend = "aot_eager_decomp_partition"  # the compiler's choice of what to keep, without kernels
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model = f"model={{dim:128,n_layers:1,ffn_dim:384,vocab_size:512,moe:{moe}}}"
    config = debug_config(tmp_path, model, "distributed.compile=true", "data.doc_masking=false")
    kept = {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with bl.Trainer(config) as trainer:
        (block,) = (unit.module for unit in trainer.model.units if not unit.is_table)
        forward = block.forward

        def watched(*inputs):
            kept.clear()
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
                return forward(*inputs)

        block.forward = watched
        trainer.step()
        activations = kept.keys() - {each.data_ptr() for each in block.parameters()}
    torch.compiler.reset()
    planned = _saved_by_block(setting_of(arrange(config, 1), False), layer=0)
    assert sum(kept[address] for address in activations) == pytest.approx(planned, rel=0.08)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_start_on_another_node_finds_the_compiled_blocks(tmp_path):
    settings = ["distributed.compile=true", "steps=2", "stop.every_steps=1", "eval=none"]
    logs = []
    for node in ("first", "second"):
        env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / node), "TORCH_LOGS": "+torch._functorch"}
        env["BYTELATENT_CACHE"] = str(tmp_path / "shared")
        logs.append(run_app("train", *debug_arguments(tmp_path / "run", *settings), env=env).stderr)
    assert ["AOTAutograd cache hit" in log for log in logs] == [False, True]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_float8_rounds_the_matmuls_and_trains_alike(recipe, tmp_path):
    plain, rounded = (
        losses_and_gradients(debug_config(tmp_path / x, f"distributed.float8={x}", "eval=none"), 4)
        for x in ("null", recipe)
    )
    torch.testing.assert_close(rounded[0][:, 0], plain[0][:, 0], rtol=0, atol=0.05)
    for name, gradient in plain[1].items():
        assert 1e-3 < (rounded[1][name] - gradient).norm() / gradient.norm() < 0.35, name


@pytest.mark.slow
def test_float8_runs_compiled_under_fsdp_and_tp(tmp_path):
    settings = ["distributed.float8=tensorwise", "eval=none", "data.batch_size=4"]
    expected = losses_and_gradients(debug_config(tmp_path / "one", *settings), 3)[0]
    split = "distributed={tp_size:2,compile:true,selective_activation_checkpointing:true}"
    actual = on_ranks(4, losses_and_gradients, debug_config(tmp_path / "four", *settings, split), 3)
    torch.testing.assert_close(actual[0][0][:, 0], expected[:, 0], rtol=0, atol=0.05)


def fused_operations(config):
    """The fused kernels need a GPU, so the pass runs on copies of the graphs."""
    from torch._inductor.fx_passes.micro_pipeline_tp import micro_pipeline_tp_pass

    found = []

    def look(graph):
        copy = torch.fx.Graph(graph.owning_module)
        copy.output(copy.graph_copy(graph, {}))
        with _symmetric_memory._test_mode(), patch("torch.distributed.is_nccl_available"):
            micro_pipeline_tp_pass(copy)
        found.append([str(node.target) for node in copy.nodes if "symm_mem" in str(node.target)])

    patches = {"post_grad_custom_post_pass": look, "force_disable_caches": True}
    with torch._inductor.config.patch(patches), bl.Trainer(config) as trainer:
        trainer.step()
    return found


@pytest.mark.slow
def test_the_compilers_asynchronous_tp_recognises_our_collectives(tmp_path):
    config = debug_config(tmp_path, "distributed={tp_size:2,compile:true}", "eval=none")
    forward = on_ranks(2, fused_operations, config)[0][0]
    assert sum("fused_all_gather_matmul" in each for each in forward) == 2
    assert sum("fused_matmul_reduce_scatter" in each for each in forward) == 2


def test_a_kernel_that_fails_or_disagrees_is_not_chosen(tmp_path, monkeypatch):
    places, model = torch.arange(256)[None], random_decoder(sliding_window=9, window_pattern="SF")
    mask, names = MaskSpec(places, places // 100), ["auto", "flash", "cudnn", "xformers"]
    assert list(time_kernels(model.config, mask, torch.float32, names)) == names[:3]
    monkeypatch.setattr(kernels.Xformers, "__call__", lambda _, q, k, v: q + (k + v).sum())
    assert "xformers" not in time_kernels(model.config, mask, torch.float32, names)
    chosen = fastest_by_window(debug_config(tmp_path), model.config, World.alone(), names[::3])
    assert chosen == {9: "auto", None: "auto"}
