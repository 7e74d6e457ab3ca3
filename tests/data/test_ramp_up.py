from itertools import accumulate, product

import pytest
import torch

import bytelatent as bl
from bytelatent.commands.planning import size_up
from bytelatent.data.config import DataConfig
from bytelatent.planning.config import PlanConfig
from scripts.bench.peer import our_batches
from tests.helpers import column, debug_config, fit, on_ranks

RAMP = ["data.ramp_up={rows:2,steps:5}", "data.batch_size=1", "steps=7", "eval=none"]


def test_the_batch_grows_and_takes_the_same_rows_in_the_same_order(tmp_path):
    fit(config := debug_config(tmp_path, *RAMP))
    rows = torch.tensor([0, *column(tmp_path, "tokens")]).diff() // 64
    assert rows.tolist() == [2, 2, 4, 4, 6, 8, 8]
    assert size_up(config, PlanConfig())["tokens"] == 34 * 64
    ramped, steady = our_batches(config, 7), our_batches(debug_config(tmp_path / "b", *RAMP[1:]), 5)
    for name in ("tokens", "row_ids"):
        assert [getattr(b, name).tolist() for b in ramped] == [
            getattr(b, name).tolist() for b in steady[:34]
        ]


def test_the_rows_of_the_first_updates_are_the_sum_of_each_ones():
    for full, rows, steps in product((1, 8, 30), (1, 4, 8, 30), (1, 5, 7, 40)):
        ramp = {"rows": rows, "steps": steps}
        data = DataConfig(sources={"any": 1}, global_batch_size=full, ramp_up=ramp)
        sums = accumulate(map(data.rows_after, range(45)), initial=0)
        assert [data.rows_in(batches) for batches in range(46)] == list(sums)


def test_it_resumes_in_mid_ramp_on_other_ranks(tmp_path):
    settings = [*RAMP, "model.moe.n_experts=4", "model.routing.balance_loss=0.1"]
    fit(debug_config(tmp_path / "whole", *settings))
    on_ranks(2, fit, debug_config(tmp_path / "moved", *settings, "stop.every_steps=4"))
    fit(debug_config(tmp_path / "moved", *settings, "data.num_workers=3"))
    assert column(tmp_path / "moved") == pytest.approx(column(tmp_path / "whole"), abs=1e-4)
    assert min(column(tmp_path / "whole", "experts/balance_loss")) > 0.99


def test_a_start_that_the_microbatches_do_not_divide_is_refused(tmp_path):
    with pytest.raises(bl.UserError, match=r"ramp_up.rows=3 .* multiple of data.batch_size=2"):
        bl.Trainer(debug_config(tmp_path, "data.ramp_up={rows:3,steps:5}"))
