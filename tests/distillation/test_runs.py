"""Resumes, layouts, kinds of teacher and validation of whole runs."""

import shutil

import pytest
import torch
from torch.distributed.tensor import DTensor

import bytelatent as bl
from bytelatent.commands.evaluating import evaluate
from bytelatent.commands.planning import size_up
from bytelatent.config.commands import load_eval_command, load_plan_command
from bytelatent.run.distillation import building
from tests.helpers import column, fit, on_ranks
from tests.parallel.layouts import spelt
from tests.posttrain.runs import first_step, source, tiny
from tests.posttrain.test_runs import figures, fit_each

CASES = {
    "replies": "objective.divergence=jsd objective.label_weight=0.2",
    "text": "objective.records=text objective.divergence=reverse_kl data.load_async=false",
    "mixed": "objective.on_policy=0.5 objective.rollout.max_new_tokens=6 objective.label_weight=1",
    "samples": "objective.on_policy=1 objective.rollout.max_new_tokens=6",
}
SMALL = "model.dim=32 model.n_layers=2 data.tokenizer.name=bytes"


@pytest.fixture(scope="module")
def config_of(student, teacher):
    def config(case, folder, settings=""):
        common = f"init_from={student} objective.teacher={teacher} steps=4 data.batch_size=4"
        common += " eval.validation.max_steps=3"
        return tiny("distill", folder / case, f"{common} {CASES[case]}", *spelt(settings))

    return config


@pytest.fixture(scope="module")
def alone(config_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    configs = {case: config_of(case, folder) for case in CASES}
    fit_each(configs.values())
    return configs


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact(case, config_of, alone, tmp_path):
    config = config_of(case, tmp_path, "stop.every_steps=2")
    fit_each([config, config])
    assert figures(config) == figures(alone[case])
    assert len(set(column(config.dump_dir))) == 4


def test_a_step_on_samples_has_no_labels(alone):
    metrics = bl.Run(alone["mixed"].dump_dir).metrics
    assert set(metrics["on_policy"]) == {0, 1}
    assert list(metrics["cross_entropy"] == 0) == list(metrics["on_policy"] == 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "tp_size=2 eval.generator.tp_size=2",
        "pp_size=2",
        pytest.param("pp_size=2 pp_schedule=zero_bubble_v", marks=pytest.mark.exhaustive),
        pytest.param("dp_replicate=1", marks=pytest.mark.exhaustive),
        pytest.param("cp_size=2", marks=pytest.mark.exhaustive),
        pytest.param("dp_replicate=2", marks=pytest.mark.exhaustive),
    ],
)
def test_each_layout_gives_the_same_losses_and_resumes(layout, config_of, alone, tmp_path):
    """Rounding could change a sample, though with these seeds it does not."""
    configs = [config_of(case, tmp_path, f"{layout} stop.every_steps=2") for case in CASES]
    on_ranks(2, fit_each, configs * 2)
    for case, config in zip(CASES, configs, strict=True):
        assert figures(config) == pytest.approx(figures(alone[case]), rel=1e-5, abs=1e-5), case


def share_of_teacher_on_this_rank(config):
    built = []
    on_meta = building.on_meta
    building.on_meta = lambda shape: built.append(on_meta(shape)) or built[-1]
    first_step(config)
    parameters = list(built[0].parameters())
    assert all(isinstance(each, DTensor) and each.grad is None for each in parameters)
    return sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters)


@pytest.mark.slow
def test_each_rank_holds_half_of_the_teacher(config_of, tmp_path):
    shares = on_ranks(2, share_of_teacher_on_this_rank, config_of("replies", tmp_path))
    assert shares == [0.5, 0.5]


@pytest.mark.parametrize(
    "settings",
    [
        "model.logit_softcap=2 model.logit_bias=true model.logit_multiplier=0.5",
        "model.moe={n_experts:4,top_k:2,expert_dim:16}",
        "model.mixers=[mamba2,attention]",
        "model.mtp.depth=1",
        "lora.rank=2",
    ],
)
def test_a_run_of_any_kind_has_nothing_to_teach_itself(settings, tmp_path):
    fit(tiny("sft", tmp_path / "a", f"{SMALL} {settings} steps=2 optim.lr=1e-2"))
    models = f"init_from={tmp_path}/a objective.teacher={tmp_path}/a"
    row, _, _ = first_step(tiny("distill", tmp_path / "b", models))
    assert row["divergence"] == pytest.approx(0, abs=1e-6)


def padded_vocabularies(folder, teacher, layout=""):
    """The bytes need 260 rows, which the teacher has."""
    settings = f"{SMALL} model.vocab_size=277 objective.teacher={teacher}"
    return tiny("distill", folder, f"{settings} objective.divergence=reverse_kl", *spelt(layout))


def loss_and_gradients(config):
    row, gradients, _ = first_step(config)
    return row["loss"], gradients


def test_rows_that_only_pad_a_vocabulary_are_left_out(teacher, tmp_path):
    loss, gradients = loss_and_gradients(padded_vocabularies(tmp_path, teacher))
    is_moved = gradients["output.weight"].any(1)
    assert 0 < loss < 10
    assert is_moved[:260].all() and not is_moved[260:].any()


@pytest.mark.slow
def test_tensor_ranks_line_up_vocabularies_of_two_sizes(teacher, tmp_path):
    expected = loss_and_gradients(padded_vocabularies(tmp_path / "a", teacher))
    split = padded_vocabularies(tmp_path / "b", teacher, "tp_size=2")
    torch.testing.assert_close(
        on_ranks(2, loss_and_gradients, split), [expected] * 2, rtol=0, atol=1e-5
    )


@pytest.mark.slow
def test_a_teachers_experts_are_split_with_the_students(tmp_path):
    shape = f"{SMALL} model.moe={{n_experts:4,top_k:2,expert_dim:16}}"
    fit(tiny("sft", tmp_path / "teacher", f"{shape} steps=4 optim.lr=1e-2"))
    alone, split = (
        tiny("distill", tmp_path / name, f"{shape} objective.teacher={tmp_path}/teacher {layout}")
        for name, layout in [("alone", ""), ("split", "distributed.ep_size=2")]
    )
    expected = [loss_and_gradients(alone)] * 2
    torch.testing.assert_close(on_ranks(2, loss_and_gradients, split), expected, rtol=0, atol=1e-5)


def test_a_run_keeps_its_teacher_when_that_run_moves_on_or_away(student, tmp_path):
    teachers_run = tiny("sft", tmp_path / "teacher", f"{SMALL} steps=4 stop.every_steps=2")
    fit(teachers_run)

    def config(name, teacher, more="stop.every_steps=1"):
        settings = f"init_from={student} objective.teacher={teacher} steps=3 {more}"
        return tiny("distill", tmp_path / name, settings)

    fit(config("unbroken", tmp_path / "teacher", more=""))
    stopped = config("stopped", tmp_path / "teacher")
    fit_each([stopped, teachers_run, stopped])
    shutil.move(tmp_path / "teacher/checkpoints/0000000002", tmp_path / "moved")
    with pytest.raises(bl.UserError, match=r"needs the weights that .*0000000002"):
        bl.Trainer(stopped)
    with pytest.raises(bl.UserError, match=r"objective.teacher=.* needs the same weights"):
        bl.Trainer(config("stopped", student))
    fit(config("stopped", tmp_path / "moved"))
    assert column(tmp_path / "stopped") == column(tmp_path / "unbroken")


@pytest.mark.parametrize("case", ["replies", "samples"])
def test_the_eval_command_validates_as_the_run_did(case, alone, tmp_path):
    evaluate(load_eval_command([f"model_path={alone[case].dump_dir}", f"dump_dir={tmp_path}"]))
    assert bl.Run(tmp_path).evals.equals(bl.Run(alone[case].dump_dir).evals)


def test_the_held_out_loss_is_that_of_sft(student, teacher, tmp_path):
    settings = f"init_from={student} steps=1 optim.lr=0 eval.validation.max_steps=3"
    runs = [
        bl.Trainer(tiny(name, tmp_path / name, f"{settings} {own}")).fit()
        for name, own in [("sft", ""), ("distill", f"objective.teacher={teacher}")]
    ]
    labels, taught = (run.evals.set_index("metric")["value"] for run in runs)
    assert taught["loss"] == pytest.approx(labels["loss"], abs=1e-5)
    assert 0 < taught["divergence"] < taught["loss"]


def test_a_prompt_that_leaves_a_sample_no_room_is_dropped_or_keeps_its_reply(tmp_path, capsys):
    records = [{"prompt": "a" * length, "completion": "b"} for length in (5, 30)]
    settings = f"{SMALL} {source(tmp_path, records)} data.seq_len=40"
    settings += " objective.rollout.max_new_tokens=16 objective.on_policy="
    row, _, _ = first_step(tiny("distill", tmp_path / "samples", f"{settings}1"))
    assert row["on_policy"] == 1
    assert "longer than 24 tokens" in capsys.readouterr().out
    row, _, _ = first_step(tiny("distill", tmp_path / "mixed", f"{settings}0.999"))
    assert row["on_policy"] == 0.5


def test_the_plan_counts_the_teachers_memory_and_work(student, teacher):
    def plan(experiment, *settings):
        common = [f"init_from={student}", "data.packing=false", "data.batch_size=2"]
        common += ["data.global_batch_size=16", "data.seq_len=128"]
        return size_up(*load_plan_command([f"+experiment={experiment}", *common, *settings]))

    labels = plan("sft")
    same, larger = (plan("distill", f"objective.teacher={each}") for each in (student, teacher))
    assert labels["memory_gib"] < same["memory_gib"] < larger["memory_gib"]
    assert labels["other_flops"] == 0
    assert same["other_flops"] == pytest.approx(same["flops"] / 3)
    assert larger["other_flops"] > 2 * same["other_flops"]
