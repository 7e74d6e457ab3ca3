import json
import os
import pickle
import shutil
import threading

import pytest
import torch

import bytelatent as bl
from bytelatent.checkpoint import checksums, saver
from bytelatent.checkpoint.config import CheckpointConfig
from tests.helpers import column, debug_config, digest, fit, logits_of, on_ranks, saved_steps

TOKENS = torch.arange(40).view(2, 20)


@pytest.fixture
def newest(finished_run, tmp_path):
    return shutil.copytree(finished_run.path / "checkpoints/0000000020", tmp_path / "copy")


def sign_again(folder):
    (folder / checksums.FILE).unlink()
    files = [file for file in folder.rglob("*") if file.is_file()]
    (folder / checksums.FILE).write_text(json.dumps(checksums.measure(folder, files)))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip_a_bit, os.unlink, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize("name", ["__0_0.distcp", "manifest.json", "checksums.json"])
def test_a_damaged_newest_checkpoint_is_set_aside_and_trained_again(
    harm, name, finished_run, tmp_path, capsys
):
    run = shutil.copytree(finished_run.path, tmp_path / "run")
    harm(run / "checkpoints/0000000020" / name)
    before = sorted(digest(run / "checkpoints/0000000020").values())
    with bl.Trainer(debug_config(run, "data.load_async=false")) as trainer:
        assert trainer.step()["loss"] == column(finished_run.path)[10]
    assert "checkpoint of step 20 is damaged" in capsys.readouterr().out
    assert (saved_steps(run), len(column(run))) == ([10], 11)
    assert sorted(digest(run / "checkpoints/damaged-0000000020-1").values()) == before


def test_each_rank_checks_a_share_and_a_run_never_falls_back_to_nothing(tmp_path):
    config = debug_config(tmp_path, "steps=2", "checkpoint.dump.every=1", "eval=none")
    on_ranks(2, fit, config)
    flip_a_bit(tmp_path / "checkpoints/0000000002/__1_0.distcp")
    on_ranks(2, fit, config)
    assert (tmp_path / "checkpoints/damaged-0000000002-1").exists()
    for step in (1, 2):
        flip_a_bit(tmp_path / f"checkpoints/{step:010}/__1_0.distcp")
    for use in (lambda: fit(config), lambda: bl.load(tmp_path)):
        with pytest.raises(bl.UserError, match="does not match its checksum"):
            use()
    assert saved_steps(tmp_path) == [1, 2]


def test_survivors_are_each_familys_newest_and_the_off_grid_saves():
    config = CheckpointConfig(dump={"every": 10, "keep": 2}, eval={"every": 25, "keep": -1})
    assert config.survivors([10, 20, 25, 30, 33, 40, 50, 60]) == {25, 33, 50, 60}


def test_a_run_saves_and_prunes_by_both_rules(tmp_path):
    rules = ["checkpoint.dump={every:2,keep:2}", "checkpoint.eval={every:3,keep:1}"]
    bl.Trainer(debug_config(tmp_path, "steps=11", *rules)).fit()
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [f"{n:010}" for n in (8, 9, 10, 11)]


def live_logits_at_each_save(config):
    trainer, logits = bl.Trainer(config), []
    for _ in range(config.steps):
        trainer.step()
        with torch.no_grad():
            logits.append(logits_of(trainer.model, TOKENS))
        trainer.model.reshard()
    return logits


def test_uneven_shards_are_saved_fresh_each_time(tmp_path):
    settings = ["steps=3", "model.ffn_dim=37", "checkpoint.dump={every:1,keep:0}", "eval=none"]
    live = on_ranks(2, live_logits_at_each_save, debug_config(tmp_path, *settings))[0]
    for step, expected in enumerate(live, 1):
        torch.testing.assert_close(
            bl.load(tmp_path / f"checkpoints/{step:010}").logits(TOKENS), expected
        )


def test_training_goes_on_while_a_save_is_written_and_does_not_leak_into_it(tmp_path, monkeypatch):
    may_write, write = threading.Event(), saver.write_tensors
    monkeypatch.setattr(saver, "write_tensors", lambda *a: may_write.wait(60) and write(*a))
    with bl.Trainer(debug_config(tmp_path, "checkpoint.dump.every=4")) as trainer:
        for _ in range(4):
            trainer.step()
        expected = logits_of(trainer.model, TOKENS)
        trainer.step()
        assert saved_steps(tmp_path) == []
        may_write.set()
    assert torch.equal(bl.load(tmp_path).logits(TOKENS), expected)


def test_a_failed_save_is_reported_and_leaves_the_last_one(tmp_path, monkeypatch):
    config = debug_config(tmp_path, "checkpoint.dump={every:2,keep:1}", "stop.every_steps=2")
    bl.Trainer(config).fit()
    before = digest(tmp_path / "checkpoints")

    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(bl.UserError, match=r"Could not save step 4.*No space left"):
        bl.Trainer(config).fit()
    assert digest(tmp_path / "checkpoints") == before


def test_a_diverged_run_does_not_replace_its_good_checkpoints(tmp_path):
    trainer = bl.Trainer(debug_config(tmp_path, "checkpoint.dump={every:2,keep:1}"))
    for _ in range(3):
        trainer.step()
    trainer.model.norm.weight.data[0] = torch.nan
    with pytest.raises(bl.UserError, match="diverged"):
        trainer.fit()
    assert saved_steps(tmp_path) == [2]


def test_a_later_format_is_refused(newest):
    manifest = json.loads((newest / "manifest.json").read_text())
    assert manifest["format_version"] == 2
    (newest / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    sign_again(newest)
    with pytest.raises(bl.UserError, match=r"version 99.*Upgrade"):
        bl.load(newest)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "manifest.json"])
def test_a_truncated_file_is_an_error_that_names_the_checkpoint(name, newest):
    os.truncate(newest / name, 100)
    with pytest.raises(bl.UserError, match=str(newest)):
        bl.load(newest)


def test_loading_runs_no_code_from_the_metadata(newest, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (newest / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    sign_again(newest)
    with pytest.raises(bl.UserError, match=r"asks to run posix\.mkdir"):
        bl.load(newest)
    assert not (tmp_path / "ran").exists()
