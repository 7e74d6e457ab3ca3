"""apps.plan, the cutting of stages, and the refusal of layouts."""

import json
import re
import runpy

import pytest
import torch
import torch.distributed as dist
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

import bytelatent as bl
from bytelatent.commands.planning import size_up
from bytelatent.config.commands import load_plan_command
from bytelatent.config.layouts import RANKS, arrange, changed, nearest_layouts, try_to_arrange
from bytelatent.core.shards import local_shard
from bytelatent.models.decoder import Decoder
from bytelatent.parallel.config import DistributedConfig, Schedule
from bytelatent.parallel.passes import parallelize
from bytelatent.parallel.stages import plan_pipeline
from bytelatent.parallel.world import World
from tests.helpers import debug_config, on_ranks, run_app, run_here
from tests.parallel.layouts import spelt

LARGE_LM = ["+experiment=large_lm", "model.vocab_size=128256"]


def plan(*arguments):
    return size_up(*load_plan_command(arguments))


def test_the_command_prints_one_object_without_the_data():
    figures = json.loads(run_app("plan", *LARGE_LM, "world_size=64", "json=true").stdout)
    assert figures["parameters"] == figures["active_parameters"] == 1_809_946_624
    assert figures["tokens"] == 60_000 * 256 * 4096
    assert figures["hours"] == pytest.approx(figures["flops"] / (64 * 989e12 * 0.4 * 3600))
    assert figures["fits"] and "memory_gib" in figures["estimates"]


@pytest.mark.parametrize("has_experts", [False, True])
def test_the_printed_plan_fits_80_columns_and_names_active_parameters_only_for_experts(
    has_experts, monkeypatch, capsys
):
    monkeypatch.setenv("COLUMNS", "80")
    run_here("plan", *LARGE_LM, "world_size=8", *["model.moe.n_experts=8"] * has_experts)
    printed = capsys.readouterr().out
    assert "activations" in printed and "…" not in printed
    assert ("active for" in " ".join(printed.split())) == has_experts


def test_bloom_has_its_published_size_and_does_not_fit_one_node():
    figures = plan("model=bloom_176b", "world_size=8", "gpu=A100", "layouts=3")
    assert figures["parameters"] == 176_247_271_424
    assert (figures["fits"], figures["layouts"]) == (False, [])


def test_every_ranked_layout_fits_and_learns_the_same():
    base = ["+experiment=bloom_3d", "gpu=A100"]
    ranked = plan(*base, "layouts=3")["layouts"]
    assert len(ranked) == 3
    for layout in ranked:
        figures = plan(*base, *layout["overrides"].split())
        assert (figures["fits"], figures["tokens_per_step"]) == (True, 64 * 2048)
        assert figures["memory_gib"] == layout["memory_gib"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["+experiment=large_lm"], "set model.vocab_size"),
        ([*LARGE_LM, "gpu=Z80"], "gpu_memory_gib"),
        ([*LARGE_LM, "world_size=0"], "world_size=0"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(bl.UserError, match=message):
        plan(*arguments)


def bytes_of_state(folder, layouts):
    sizes = []
    for layout in layouts:
        trainer = bl.Trainer(debug_config(folder, *spelt(layout)))
        moments = [t for name, t in trainer._loop.optimizer.tensors().items() if "exp_avg" in name]
        sizes.append(sum(local_shard(t).nbytes for t in [*trainer.model.parameters(), *moments]))
    return sizes


def test_weights_and_moments_are_as_planned_and_fall_with_the_ranks(tmp_path):
    layouts = ["", "tp_size=2", "pp_size=2", "tp_size=2 pp_size=2", "cp_size=4"]
    by_rank = on_ranks(4, bytes_of_state, tmp_path, layouts)
    for layout, sizes in zip(layouts, zip(*by_rank, strict=True), strict=True):
        figures = plan("+experiment=debug", "world_size=4", *spelt(layout))
        planned = [each["weights"] + each["optimizer"] for each in figures["memory_by_stage"]]
        assert max(sizes) == pytest.approx(max(planned) * 2**30)
        assert max(sizes) == pytest.approx(12 * figures["parameters"] / 4, rel=0.01)


@pytest.mark.parametrize(
    ("layers", "settings", "sizes"),
    [
        (80, {"pp_size": 10}, [7, 8, 8, 8, 8, 8, 8, 9, 9, 7]),
        (70, {"pp_size": 12}, [5, *[6] * 10, 5]),  # as BLOOM was trained
        (62, {"pp_size": 2, "layers_per_stage": 2, "round_stages": "down"}, [3, 3, *[2] * 28]),
        (62, {"pp_size": 2, "layers_per_stage": 2}, [*[2] * 30, 1, 1]),
        (6, {"pp_size": 2, "pp_schedule": "dual_pipe_v"}, [1, 2, 2, 1]),
    ],
)
def test_stages_are_cut_as_asked(layers, settings, sizes):
    stages = plan_pipeline(DistributedConfig(**settings), layers, 64).stages
    assert [len(stage.layers) for stage in stages] == sizes
    assert [layer for stage in stages for layer in stage.layers] == list(range(layers))


@pytest.mark.parametrize(
    ("ranks", "layout", "cause", "remedy"),
    [
        (1, "tp_size=2", "does not divide the 1 rank", "on 2 rank(s)"),
        (4, "tp_size=4", "2 key and value heads", "distributed.tp_size=2"),
        (4, "dp_replicate=3", "dp_replicate=3 does not divide", "dp_replicate=1"),
        (3, "cp_size=3", "3 equal pieces|6 equal pieces", "on 3 rank|cp_size=1"),
        (8, "cp_size=8 ulysses_size=8", "4 heads", "ulysses_size=null"),
        (8, "pp_size=8", "cannot fill 8", "distributed.pp_size=4"),
        (2, "pp_size=2 stage_layers=[1,2]", "add up to", "stage_layers=null"),
        (2, "pp_size=2 stage_layers=[1,1,2]", "equally many", "stage_layers=null"),
        (2, "pp_size=2 pp_schedule=1f1b layers_per_stage=1", "1 stage", "pp_schedule=auto"),
        (2, "pp_size=2 pp_schedule=dual_pipe_v data.batch_size=4", "4 micro", "batch_size=2"),
        (4, "pp_size=4 layers_per_stage=2 round_stages=down", "rounded down", "per_stage=null"),
        (3, "", "does not divide among 3", "on 4 rank(s)"),
    ],
)
def test_an_impossible_layout_is_refused_with_those_nearest(ranks, layout, cause, remedy, tmp_path):
    with pytest.raises(bl.UserError) as error:
        arrange(debug_config(tmp_path, *spelt(layout)), ranks)
    problem, _, suggestions = str(error.value).partition("The nearest layouts that would work:")
    assert re.search(cause, problem)
    assert any(each in suggestions for each in remedy.split("|"))


SIZE = st.integers(1, 6)
DEBUG = bl.load_config(["+experiment=debug"])


@settings(deadline=None, derandomize=True)
@given(
    st.integers(1, 24),
    st.fixed_dictionaries(
        {f"distributed.{key}": SIZE for key in ("tp_size", "pp_size", "cp_size", "dp_replicate")}
        | {f"distributed.{key}": st.none() | SIZE for key in ("ulysses_size", "layers_per_stage")}
        | {"distributed.pp_schedule": st.sampled_from(Schedule.__args__), "data.batch_size": SIZE}
    ),
)
def test_every_refusal_has_a_suggestion_that_works(ranks, changes):
    config = changed(DEBUG, changes)
    try:
        try_to_arrange(config, ranks)
    except bl.UserError:
        suggestions = nearest_layouts(config, ranks)
        assert suggestions
        for each in suggestions:
            arranged = try_to_arrange(changed(config, each), each.get(RANKS, ranks))
            assert arranged.config.data.global_batch_size == 8


def test_the_command_refuses_a_layout_before_it_writes_anything(tmp_path):
    arguments = ["+experiment=debug", f"dump_dir={tmp_path}/run", "distributed.pp_size=2"]
    assert "on 2 rank(s)" in run_app("train", *arguments, status=2).stderr
    assert not (tmp_path / "run").exists()


def build_as_rank(rank):
    """Runs its stage too, on tensors without storage."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", rank=rank, world_size=80, store=FakeStore())
    run = arrange(bl.load_config(["+experiment=bloom_3d", "distributed.compile=false"]), 80)
    world = World(torch.device("cpu"), rank, run.layout, host_group=dist.group.WORLD)
    [stage] = run.pipeline.stages_of(world.pipeline_rank).values()
    with torch.device("meta"):
        model = Decoder(run.config.model)
    model.to_empty = lambda device: None
    parallelize(model, run.config.distributed, world, [stage])
    with FakeTensorMode(allow_non_fake_inputs=True):
        Decoder.to_empty(model, device="cpu")
        tokens, stream = torch.zeros(1, 2048, dtype=torch.int64), torch.empty(1, 256, 14400)
        output = model(
            *(tokens, tokens),
            lambda head, hidden: [head.cross_entropy(hidden[0], tokens[0], tokens[0].float())],
            stage=stage,
            received=[stream.bfloat16()],
        )[0]
    shapes = {name: tuple(local_shard(p).shape) for name, p in model.named_parameters()}
    return shapes, tuple(output.shape)


def test_the_first_and_last_stages_of_the_whole_bloom_job_build():
    (first, sent), (last, loss) = (on_ranks(1, build_as_rank, rank)[0] for rank in (0, 79))
    assert (sent, loss) == ((1, 256, 14400), ())
    assert first["embedding.weight"] == last["embedding.weight"] == (31360, 14400)
    assert first["layers.6.attention.query.weight"] == (12 * 150, 14400)
    assert last["layers.73.feed_forward.down.weight"] == (14400, 7200)
    assert first.keys() & last.keys() == {"embedding.weight"}


def test_the_bloom_job_has_its_recipes_values(public_data):
    recipe = yaml.safe_load((public_data.parent / "recipes/bloom_azureml_job.yaml").read_text())
    flags = dict(re.findall(r"--([\w-]+) (?!--)(.*?)(?= --|$)", recipe["command"]))
    config = bl.load_config(["+experiment=bloom_3d"])
    model, optim, data = config.model, config.optim, config.data
    ours = {
        "tensor-model-parallel-size": config.distributed.tp_size,
        "pipeline-model-parallel-size": config.distributed.pp_size,
        "num-layers": model.n_layers,
        "num-attention-heads": model.n_heads,
        "init-method-std": model.init_base_std,
        "pad-vocab-size-to": model.vocab_size,
        "seq-length": data.seq_len,
        "micro-batch-size": data.batch_size,
        "global-batch-size": data.global_batch_size,
        "lr": optim.lr,
        "min-lr": optim.lr * optim.lr_min_ratio,
        "clip-grad": optim.clip,
        "weight-decay": optim.weight_decay,
        "adam-beta1": optim.beta1,
        "adam-beta2": optim.beta2,
        "adam-eps": optim.epsilon,
        "train-iters": config.steps,
        "seed": config.seed,
        "save-interval": config.checkpoint.dump.every,
        "eval-interval": config.checkpoint.eval.every,
        "exit-interval": config.stop.every_steps,
        "exit-duration-in-mins": config.stop.after_minutes,
    }
    assert ours == pytest.approx({key: float(flags[key]) for key in ours})
    blend = flags["data-path"].split()
    assert data.sources == {
        path.partition("/")[2]: float(weight)
        for weight, path in zip(blend[::2], blend[1::2], strict=True)
    }
    assert (config.launcher.name, config.launcher.ranks, data.split) == ("azureml", 80, [90, 5, 5])


def test_post_training_is_planned_without_fetching_its_model(monkeypatch):
    monkeypatch.setattr("bytelatent.config.init_from.locate", pytest.fail)
    assert plan("+experiment=sft")["parameters"] == 134_515_008


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch")
def test_emulating_with_a_cpu_build_of_torch_names_the_remedy():
    refusal = run_app("plan", "+experiment=debug", "emulate=true", "json=true", status=2)
    assert "needs a CUDA build of torch" in refusal.stderr
    assert "pip install torch" in refusal.stderr
    assert not refusal.stdout


def test_emulating_without_a_compiler_names_the_remedy(tmp_path, monkeypatch, capsys):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libtorch_cuda.so").touch()
    monkeypatch.setattr("bytelatent.emulation.building._package_folder", lambda name: tmp_path)
    monkeypatch.setenv("CXX", str(tmp_path / "no_compiler"))
    monkeypatch.setattr("sys.argv", ["plan", "+experiment=debug", "emulate=true"])
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("apps.plan", run_name="__main__")
    assert ending.value.code == 2
    assert "name a compiler in CXX" in capsys.readouterr().err
