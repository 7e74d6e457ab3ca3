import json
import signal
from functools import partial

import psutil
import pytest
import torch

import bytelatent as bl
from bytelatent.optim.adamw import AdamW
from tests.helpers import column, debug_config


def test_the_contracts_example(tmp_path, finished_run):
    children = set(psutil.Process().children())
    config = debug_config(tmp_path)
    trainer = bl.Trainer(config)
    row = trainer.step()
    run = trainer.fit()
    assert run == bl.Run(config.dump_dir)
    assert run.metrics.iloc[0].to_dict() == row
    assert set(row) >= {"step", "loss", "grad_norm", "lr", "tokens", "tokens_per_second", "mfu"}
    assert run.metrics["loss"].tolist() == column(finished_run.path)
    assert run.metrics["loss"].iloc[-1] < row["loss"] - 2
    assert list(run.evals.columns) == ["step", "task", "metric", "value"]
    assert len(run.plot().axes[0].lines) == 3
    assert bl.load_config([f"+experiment={tmp_path}/config.yaml"]) == trainer.config
    assert (
        json.loads((tmp_path / "environment.json").read_text())["packages"]["torch"]
        == torch.__version__
    )
    assert not torch.distributed.is_initialized()
    assert set(psutil.Process().children()) <= children
    with pytest.raises(bl.UserError, match="All 20 steps are done"):
        trainer.step()


def test_one_trainer_goes_on_after_a_stop(tmp_path, finished_run):
    trainer = bl.Trainer(debug_config(tmp_path, "stop.every_steps=12"))
    assert len(trainer.fit().metrics) == 12
    assert trainer.fit().metrics["loss"].tolist() == column(finished_run.path)


def test_a_second_trainer_takes_the_folder_over_from_the_first(tmp_path):
    first = bl.Trainer(debug_config(tmp_path))
    loss = first.step()["loss"]
    with bl.Trainer(debug_config(tmp_path)) as second:
        second.step()
    assert column(tmp_path) == [loss]
    with pytest.raises(bl.UserError, match="newer Trainer"):
        first.step()


def test_an_error_in_mid_step_loses_no_rows(tmp_path, finished_run):
    trainer = bl.Trainer(debug_config(tmp_path))
    trainer.step()

    def interrupt(*_):
        raise KeyboardInterrupt

    with trainer.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        trainer.step()
    assert trainer.fit().metrics["loss"].tolist() == column(finished_run.path)


def test_ctrl_c_in_mid_update_waits_for_its_end(tmp_path, finished_run, monkeypatch):
    trainer, apply = bl.Trainer(debug_config(tmp_path)), AdamW._call_kernel
    trainer.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        press = partial(signal.raise_signal, signal.SIGINT)
        patch.setattr(AdamW, "_call_kernel", lambda *inputs: (apply(*inputs), press()))
        trainer.step()
    assert trainer.fit().metrics["loss"].tolist() == column(finished_run.path)


def test_a_config_shows_only_what_differs_from_the_defaults():
    config = bl.load_config(["+experiment=debug", "optim.beta2=0.5"])
    assert repr(config.optim) == "OptimConfig(lr=0.003, beta2=0.5, warmup=2)"


def test_a_users_objective_and_callback_need_no_edit_to_the_library(tmp_path, finished_run):
    class Doubled(bl.Objective):
        weights = {"nll": 2.0}  # noqa: RUF012

        def counts(self, batch):
            return dict.fromkeys(("nll", "likelihood"), batch.loss_weights.sum().item())

        def sums(self, batch, head, hidden):
            log_probs = head.log_probs(batch.select(hidden), batch.select(batch.targets))
            return {"nll": -log_probs.sum(), "likelihood": log_probs.exp().sum()}

    class StopAtTwo(bl.Callback):
        def after_step(self, loop):
            loop.stop_requested = True

    run = bl.Trainer(debug_config(tmp_path), objective=Doubled(), callbacks=[StopAtTwo()]).fit()
    first = run.metrics.iloc[0]
    assert len(run.metrics) == 2
    assert first["loss"] == 2 * first["nll"] == pytest.approx(2 * column(finished_run.path)[0])
    assert first["grad_norm"] == pytest.approx(2 * column(finished_run.path, "grad_norm")[0])
    assert 0 < first["likelihood"] < 0.1


def test_kernel_switches_hold_during_a_step_only(tmp_path):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.are_deterministic_algorithms_enabled()

    seen = set()
    settings = "distributed={matmul_allow_tf32:true,deterministic:true}"
    with bl.Trainer(debug_config(tmp_path, settings)) as trainer:
        trainer.model.register_forward_hook(lambda *_: seen.add(switches()))
        trainer.step()
        assert (seen, switches()) == ({(True, True)}, (False, False))


def test_a_loaded_run_scores_and_generates(finished_run):
    model = bl.load(finished_run.path)
    assert model.logits([[1, 2, 3]]).shape == (1, 3, 260)
    samples = [
        model.generate(["def"], max_new_tokens=20, temperature=1.0, seed=n) for n in (0, 0, 1)
    ]
    assert samples[0] == samples[1] != samples[2]
    [figure] = model.evaluate(["python_docs_perplexity"], limit=2).to_dict("records")
    assert figure["metric"] == "bits_per_byte"
    assert 4 < figure["value"] < 6
    with pytest.raises(bl.UserError, match="Did you mean temperature"):
        model.generate(["def"], temprature=1)
