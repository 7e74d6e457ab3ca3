import math

import pytest
import torch

import bytelatent as bl
from bytelatent.objectives.next_token import NextToken
from tests.helpers import column, debug_config, on_ranks, saved_steps, wait_until, whole


class Spiking(NextToken):
    """Scales the loss of chosen global batches, counted from 1."""

    def __init__(self, factor, *batches):
        self.factor, self.batches = factor, batches

    def sums(self, batch, head, hidden):
        # One row alone, so that on two ranks only one of them meets it.
        is_hit = any(8 * (number - 1) in batch.row_ids for number in self.batches)
        return {"loss": super().sums(batch, head, hidden)["loss"] * (self.factor if is_hit else 1)}


def steps_that_change_nothing(config, objective):
    def state():
        tensors = dict(trainer.model.named_parameters()) | trainer._loop.optimizer.tensors()
        return [whole(t) for name, t in tensors.items() if not name.startswith("guard.")]

    with bl.Trainer(config, objective=objective) as trainer:
        unchanged = []
        for _ in range(config.steps):
            before, row = state(), trainer.step()
            unchanged += [row["step"]] * all(map(torch.equal, before, state()))
    return unchanged


@pytest.mark.parametrize("ranks", [0, 2])
def test_an_update_that_is_not_finite_is_never_applied(ranks, tmp_path):
    arguments = debug_config(tmp_path, "steps=6", "eval=none"), Spiking(math.inf, 3, 4)
    if ranks:
        assert on_ranks(ranks, steps_that_change_nothing, *arguments) == [[3, 4]] * ranks
    else:
        assert steps_that_change_nothing(*arguments) == [3, 4]
    assert column(tmp_path, "skipped") == [0, 0, 1, 2, 2, 2]
    assert "By step 3, 1 more update(s) were skipped" in (tmp_path / "logs/rank0.log").read_text()


@pytest.mark.parametrize(("factor", "skipped"), [("null", []), (5, [14])])
def test_an_outlier_is_skipped_if_the_config_asks(factor, skipped, tmp_path):
    config = debug_config(tmp_path, "steps=15", "eval=none", f"optim.spikes.factor={factor}")
    assert steps_that_change_nothing(config, Spiking(200, 14)) == skipped


def test_outliers_that_last_become_the_new_level(tmp_path):
    config = debug_config(tmp_path, "eval=none", "optim.spikes={factor:5,max_skips:3}")
    assert steps_that_change_nothing(config, Spiking(200, *range(13, 21))) == [13, 14, 15]


def test_too_many_skips_in_a_row_end_the_run_also_between_logged_steps(tmp_path):
    config = debug_config(tmp_path, "logging.freq=8", "optim.spikes.max_skips=2")
    with pytest.raises(bl.UserError, match=r"by step 8.*max_skips=2"):
        bl.Trainer(config, objective=Spiking(math.nan, 2, 3, 4)).fit()


ROLLING_BACK = ["steps=10", "eval=none", "checkpoint.dump.every=4", "optim.spikes.max_rollbacks=1"]


def fit_with(config, objective):
    bl.Trainer(config, objective=objective).fit()


def test_a_rollback_equals_a_run_that_never_had_those_batches_also_across_a_stop(tmp_path):
    class PassingOver(bl.Callback):
        def before_step(self, loop):
            for _ in range(3 * (loop.step == 4)):
                loop.source.next_update()

    bl.Trainer(debug_config(tmp_path / "expected", *ROLLING_BACK), callbacks=[PassingOver()]).fit()
    for _ in range(2):
        fit_with(
            debug_config(tmp_path / "run", *ROLLING_BACK, "stop.every_steps=9"),
            Spiking(math.nan, 7),
        )
    for name in ("step", "loss", "tokens"):
        assert column(tmp_path / "run", name) == column(tmp_path / "expected", name)
    assert column(tmp_path / "run", "rollbacks") == [0] * 4 + [1] * 6
    assert (
        "Step 7 has a spike. Rolling back to step 4"
        in (tmp_path / "run/logs/rank0.log").read_text()
    )
    on_ranks(2, fit_with, debug_config(tmp_path / "two", *ROLLING_BACK), Spiking(math.nan, 7))
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "expected"), abs=1e-4)


def test_a_rollback_passes_over_a_damaged_checkpoint(tmp_path):
    class Damaging(bl.Callback):
        def before_step(self, loop):
            if loop.step == 8 and not loop.metrics()["rollbacks"]:
                wait_until(lambda: 8 in saved_steps(tmp_path))
                (tmp_path / "checkpoints/0000000008/__0_0.distcp").write_bytes(b"")

    config = debug_config(tmp_path, *ROLLING_BACK)
    bl.Trainer(config, objective=Spiking(math.nan, 9), callbacks=[Damaging()]).fit()
    assert column(tmp_path, "rollbacks") == [0] * 4 + [1] * 6
    assert (tmp_path / "checkpoints/damaged-0000000008-1").exists()


def test_rollbacks_are_capped(tmp_path):
    with pytest.raises(bl.UserError, match="max_rollbacks=1 are used up"):
        fit_with(debug_config(tmp_path, *ROLLING_BACK), Spiking(math.nan, 6, 8))
