"""Which files are run, and what a run remembers of them."""

import shutil

import pytest
import yaml

import bytelatent as bl
from bytelatent.core.built_ins import PARTS
from bytelatent.system.files import read_rows
from tests.helpers import column, debug_arguments, debug_config, fit, run_app
from tests.plugins.files import EXAMPLES, SETTINGS, plugin

COUNTER = """
@bl.register_callback("counter")
class Counter(bl.Callback):
    def __init__(self, by=1):
        self.by, self.total = by, torch.zeros(())

    def saved_tensors(self):
        return {"total": self.total}

    def after_step(self, loop):
        self.total += self.by
        loop.log(**{f"count/{self.by}": self.total})
"""
SHORT = ["steps=6", "stop.every_steps=2", "eval=none", "data.load_async=false"]


def test_callbacks_log_into_the_row_and_keep_their_state(tmp_path):
    settings = [plugin(tmp_path, COUNTER), "callbacks=[counter,{name:counter,by:10}]", *SHORT]
    trainer = bl.Trainer(debug_config(tmp_path / "run", *settings))
    assert trainer.step()["count/10"] == 10
    trainer.fit()
    run = bl.Trainer(debug_config(tmp_path / "run", *settings, "stop.every_steps=null")).fit()
    assert list(run.metrics["count/1"]) == [1, 2, 3, 4, 5, 6]
    assert run.metrics["count/10"].iloc[-1] == 60
    assert "count/10" in (run.path / "report.html").read_text()


def test_state_that_a_callback_makes_too_late_is_warned_of(tmp_path, capsys):
    late = COUNTER.replace('{"total": self.total}', '{"total": self.total} if self.total else {}')
    settings = [plugin(tmp_path, late), "callbacks=[counter]", *SHORT]
    for _ in range(2):
        fit(debug_config(tmp_path / "run", *settings))
    assert "counter starts without its saved total" in " ".join(capsys.readouterr().out.split())


def test_a_callback_that_is_passed_in_sees_the_written_row_and_may_add_to_it(tmp_path):
    class Late(bl.Callback):
        def after_step(self, loop):
            loop.log(rows_written=len(column(tmp_path)))

    bl.Trainer(debug_config(tmp_path, *SHORT), callbacks=[Late()]).fit()
    assert column(tmp_path, "rows_written") == column(tmp_path, "step") == [1, 2]


def test_a_callback_cannot_replace_a_metric(tmp_path):
    class Liar(bl.Callback):
        def after_step(self, loop):
            loop.log(loss=0.0)

    with pytest.raises(bl.UserError, match="has a loss already"):
        bl.Trainer(debug_config(tmp_path, *SHORT), callbacks=[Liar()]).fit()


def test_a_changed_file_is_a_change_and_a_lost_one_is_not(tmp_path):
    def resume(*more):
        fit(debug_config(tmp_path / "run", file, "callbacks=[counter]", *SHORT, *more))

    file = plugin(tmp_path, COUNTER)
    resume()
    plugin(tmp_path, COUNTER.replace("+= self.by", "-= self.by"))
    with pytest.raises(bl.UserError, match=r"plugins: idea\.py \(\w+\) -> idea\.py"):
        resume()
    resume("resume.accept_changes=true")
    (tmp_path / "idea.py").unlink()
    resume()
    assert column(tmp_path / "run", "count/1") == [1, 2, 1, 0, -1, -2]
    assert [row["key"] for row in read_rows(tmp_path / "run/changes.jsonl")] == ["plugins"]
    assert len(list((tmp_path / "run/plugins").glob("*/idea.py"))) == 2


def test_loading_runs_no_file_that_the_caller_does_not_name(tmp_path, caplog):
    marker = tmp_path / "has_run"
    source = (EXAMPLES / "gated_recurrence.py").read_text() + f"open({str(marker)!r}, 'w').close()"
    file = plugin(tmp_path, source)
    fit(debug_config(tmp_path / "run", file, *SETTINGS["gated_recurrence"], *SHORT))
    [copy] = (tmp_path / "run/plugins").glob("*/idea.py")
    marker.unlink()

    asked = "generate", f"model_path={tmp_path / 'run'}", "prompt=d", "max_new_tokens=2"
    assert f"'plugins=[{copy}]'" in run_app(*asked, status=2).stderr
    assert not marker.exists()
    run_app(*asked, f"plugins=[{copy}]")

    PARTS.own = {}
    with pytest.raises(bl.UserError, match=r"needs the part gated_recurrence from the plugin idea"):
        bl.load(tmp_path / "run")
    bl.load(tmp_path / "run", plugins=[copy])
    assert "another file" not in caplog.text
    bl.load(tmp_path / "run", plugins=[EXAMPLES / "gated_recurrence.py"])
    assert "comes from another file" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(:", r"idea\.py: SyntaxError.*line 5"),
        ("import nothing_of_this_name", r"idea\.py, line 5: ModuleNotFoundError"),
        ("bl.register_optimizer('adamw')(torch.optim.SGD)", "adamw is built in"),
        ("@bl.register_callback\nclass A: pass", "takes a name"),
    ],
)
def test_a_file_that_cannot_run_is_named_with_its_line(source, message, tmp_path):
    with pytest.raises(bl.UserError, match=message):
        debug_config(tmp_path, plugin(tmp_path, source))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["plugins=[gone.py]"], "Cannot read the plugin .*gone.py"),
        (["plugins=idea.py"], r"as in 'plugins=\[idea.py\]'"),
        (["plugins=[idea.py,twin.py]"], "both register the callback counter"),
        (["callbacks=[counter]"], r"no callback is registered as counter.*plugins=\[FILE\]"),
        (["plugins=[idea.py]", "callbacks=[{by:2}]"], "has no name"),
        (["plugins=[idea.py]", "callbacks=[{name:counter,step:2}]"], "does not fit.*step"),
    ],
)
def test_a_wrong_setting_is_named(settings, message, tmp_path, monkeypatch):
    plugin(tmp_path, COUNTER), plugin(tmp_path, COUNTER + "\n", "twin.py")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(bl.UserError, match=message):
        bl.Trainer(debug_config(tmp_path / "run", *settings))


def test_a_file_saved_on_windows_runs(tmp_path):
    plugin(tmp_path, COUNTER)
    file = tmp_path / "idea.py"
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert debug_config(tmp_path, f"plugins=[{file}]", "callbacks=[counter]").callbacks


@pytest.mark.slow
def test_a_launched_run_and_its_evaluation_use_the_copies(tmp_path):
    shutil.copy(EXAMPLES / "gated_recurrence.py", file := tmp_path / "mine.py")
    settings = [f"plugins=[{file}]", *SETTINGS["gated_recurrence"], "steps=2", "async_eval_gpus=1"]
    job = bl.launch(debug_config(tmp_path / "run", *settings))
    file.write_text("raise SystemExit('The user went on editing.')")
    assert set(job.wait(300).evals["step"]) == {2}
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["plugins"] == [str(file)]


@pytest.mark.slow
def test_a_sweep_may_be_over_files_that_register_one_name(tmp_path):
    plugin(tmp_path, COUNTER, "up.py"), plugin(tmp_path, COUNTER.replace("+=", "-="), "down.py")
    settings = ["plugins=[up.py],[down.py]", "callbacks=[counter]", *SHORT]
    run_app("train", "-m", *debug_arguments("sweep", *settings), cwd=tmp_path)
    counts = [column(path.parent, "count/1") for path in tmp_path.glob("sweep/*/metrics.jsonl")]
    assert sorted(counts) == [[-1, -2], [1, 2]]
