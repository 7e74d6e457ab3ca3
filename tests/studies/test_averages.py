import pytest
import torch
from safetensors.torch import load_file

import bytelatent as bl
from bytelatent.system.files import read_rows
from tests.helpers import column, debug_config, fit, on_ranks, run_here
from tests.studies.conftest import BRIEFLY
from tests.studies.test_branches import at

AVERAGING = ("data.load_async=false", "steps=5", "optim.average.decay=0.7")


def exported(out, paths, *overrides):
    run_here("export", f"model_path={paths}", f"out={out}", "verify=false", *overrides)
    return load_file(out / "model.safetensors")


def weights_of(path, **options):
    return bl.load(path, **options)._decoder.state_dict()


def test_an_export_of_several_is_the_mean_of_their_tensors(parent, tmp_path):
    parts = [exported(tmp_path / str(step), at(parent, step)) for step in (4, 8, 12)]
    mean = exported(tmp_path / "mean", f"[{at(parent, 4)},{tmp_path}/8,{parent}]")
    for name, tensor in mean.items():
        assert torch.equal(tensor, torch.stack([x[name] for x in parts]).double().mean(0).float())


def test_a_mean_that_transformers_cannot_hold_is_written_as_a_checkpoint(tmp_path):
    saves = "checkpoint.dump={every:1,keep:0}"
    fit(debug_config(run := tmp_path / "run", *BRIEFLY, "model.smear=true", "steps=3", saves))
    both, out = f"model_path=[{at(run, 2)},{run}]", tmp_path / "mean"
    with pytest.raises(bl.UserError, match="format=checkpoint"):
        run_here("export", both, f"out={out}")
    run_here("export", both, f"out={out}", "format=checkpoint")
    first, second = weights_of(at(run, 2)), weights_of(run)
    torch.testing.assert_close(weights_of(out), {k: (first[k] + second[k]) / 2 for k in first})
    fit(debug_config(tmp_path / "next", *BRIEFLY, f"init_from={out}", "steps=1"))
    with pytest.raises(bl.UserError, match="holds only weights"):
        bl.load_config([f"branch_from={out}"])


def test_models_that_differ_have_no_mean(parent, tmp_path):
    fit(debug_config(tmp_path / "other", *BRIEFLY, "model.rope_theta=50", "steps=1"))
    with pytest.raises(bl.UserError, match="rope_theta=10000"):
        exported(tmp_path / "out", f"[{parent},{tmp_path}/other]")
    with pytest.raises(bl.UserError, match="no running average"):
        bl.load(parent, weights="average")


@pytest.fixture(scope="module")
def averaged(tmp_path_factory):
    """A run with a running average, which was resumed once, and its weights after each step."""
    folder, history = tmp_path_factory.mktemp("averaged"), []

    class Watching(bl.Callback):
        def after_step(self, loop):
            history.append({k: v.clone() for k, v in loop.model.state_dict().items()})

    for _ in range(2):
        config = debug_config(folder, *AVERAGING, "stop.every_steps=3")
        bl.Trainer(config, callbacks=[Watching()]).fit()
    return folder, history


def test_the_running_average_is_its_formula_and_is_evaluated_beside_the_weights(averaged, tmp_path):
    folder, history = averaged
    shares = [0.7 ** (4 - step) for step in range(5)]
    expected = {
        name: sum(share * each[name] for share, each in zip(shares, history, strict=True))
        / sum(shares)
        for name in history[0]
    }
    torch.testing.assert_close(weights_of(folder, weights="average"), expected)

    exported(tmp_path / "out", folder, "weights=average")
    run_here(
        "eval", f"model_path={tmp_path}/out", f"dump_dir={tmp_path}/scores", "+experiment=debug"
    )
    figures, witness = (bl.Report(each).table for each in (folder, tmp_path / "scores"))
    of_average = figures["average/validation/loss"].item()
    assert of_average == pytest.approx(witness["validation/loss"].item(), abs=1e-5)
    assert abs(of_average - figures["validation/loss"].item()) > 1e-3
    assert len(read_rows(folder / "evals.jsonl")) == 8


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["tp_size=1", "pp_size=2"])
def test_the_running_average_is_the_same_on_two_ranks(axis, averaged, tmp_path):
    on_ranks(2, fit, debug_config(tmp_path, *AVERAGING, f"distributed.{axis}"))
    assert column(tmp_path) == pytest.approx(column(averaged[0]), abs=1e-5)
    theirs, ours = (weights_of(each, weights="average") for each in (tmp_path, averaged[0]))
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)
