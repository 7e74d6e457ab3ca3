import gzip
import io
import json
import re
import weakref

import pytest
from rich.console import Console

import bytelatent as bl
from bytelatent.run import trainer as trainer_module
from bytelatent.run.idle_settings import idle_settings
from bytelatent.system.files import read_rows
from tests.helpers import column, debug_config, fit


def test_rows_come_at_the_first_the_last_and_every_nth_step(tmp_path, capsys):
    fit(debug_config(tmp_path, "steps=7", "logging.freq=3", "eval=none"))
    assert column(tmp_path, "step") == [1, 3, 6, 7]
    assert column(tmp_path, "tokens") == [512 * step for step in (1, 3, 6, 7)]
    line = r"step 6/7  loss [\d.]+  [\d,]+ tokens/s  MFU [\d.]+%  0:00:\d\d left"
    output = capsys.readouterr().out
    assert re.search(line, output)
    assert re.search(line, (tmp_path / "logs/rank0.log").read_text())
    assert "\x1b" not in output
    assert not (tmp_path / "evals.jsonl").exists()


def test_settings_that_cannot_act_in_so_short_a_run_are_warned_of(tmp_path, capsys):
    idle = "profiling.run=true", "data.ramp_up={rows:2,steps:9}"
    bl.Trainer(debug_config(tmp_path, "steps=1", *idle))
    output = capsys.readouterr().out
    assert all(x in output for x in ("nothing is recorded", "never gets whole"))


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ("+experiment=debug data.load_async=false data.num_workers=2", "data.num_workers"),
        ("+experiment=sft data.num_workers=2", "data.num_workers"),
        ("+experiment=grpo objective.kl_coef=0 objective.reference=old", "objective.reference"),
    ],
)
def test_a_key_that_another_leaves_idle_is_warned_of(settings, key):
    *others, _ = given = settings.split()
    for arguments, count in ((others, 0), (given, 1)):
        warnings = idle_settings(bl.load_config(arguments), has_gpu=False)
        assert sum(key in each for each in warnings) == count


def test_a_run_neither_holds_nor_reports_the_memory_of_an_earlier_one(tmp_path):
    large = bl.Trainer(debug_config(tmp_path / "large", "model.dim=768", "eval=none"))
    peak, weights = large.step()["memory_gib"], list(map(weakref.ref, large.model.parameters()))
    large.close()
    bl.Trainer(debug_config(tmp_path / "while_it_is_held", "eval=none"))
    del large
    with bl.Trainer(debug_config(tmp_path / "small", "eval=none")) as small:
        assert all(each() is None for each in weights)
        assert small.step()["memory_gib"] < peak - 0.1


def test_a_terminal_gets_a_bar_instead_of_lines(tmp_path, monkeypatch):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, width=120)
    monkeypatch.setattr(trainer_module, "Console", lambda **_: terminal)
    fit(debug_config(tmp_path, "steps=3", "eval=none"))
    assert re.search(r"━.*3/3.*loss .* tokens/s  MFU .* left", screen.getvalue())
    assert "grad_norm" not in screen.getvalue()


def test_probes_and_profiles_record_without_changing_the_run(tmp_path, finished_run):
    windows = "profiling={run:true,mem_warmup:0,mem_steps:2,profile_warmup:3,profile_steps:1}"
    with bl.Trainer(debug_config(tmp_path, "probe_freq=3", windows)) as trainer:
        losses = [trainer.step()["loss"] for _ in range(6)]
    assert losses == column(finished_run.path)[:6]

    probes = {(r["step"], r["kind"], r["name"]): r for r in read_rows(tmp_path / "probes.jsonl")}
    assert {step for step, _, _ in probes} == {3, 6}
    gradient = trainer.model.norm.weight.grad
    assert probes[6, "gradient", "norm.weight"]["rms"] == pytest.approx(
        gradient.square().mean() ** 0.5
    )
    assert (
        probes[6, "activation", "layers.3"]["max"] > probes[6, "activation", "layers.3"]["rms"] > 0
    )

    trace = json.loads(
        gzip.decompress((tmp_path / "profiling/trace-steps4-4-rank0.json.gz").read_bytes())
    )
    assert any(event.get("name") == "aten::mm" for event in trace["traceEvents"])
    assert [
        row["step"] for row in read_rows(tmp_path / "profiling/memory-steps1-2-rank0.jsonl")
    ] == [1, 2]


def test_without_a_compiler_training_says_so_and_goes_on(
    tmp_path, monkeypatch, capsys, finished_run
):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with bl.Trainer(debug_config(tmp_path, "distributed.compile=true")) as trainer:
        assert trainer.step()["loss"] == column(finished_run.path)[0]
    said = capsys.readouterr().out
    assert "needs a C++ compiler" in said and "first step compiles" not in said


@pytest.mark.parametrize("compiles", [False, True])
def test_a_run_says_that_its_first_step_will_compile(compiles, tmp_path, capsys):
    bl.Trainer(debug_config(tmp_path, f"distributed.compile={compiles}")).close()
    assert ("The first step compiles" in capsys.readouterr().out) == compiles
