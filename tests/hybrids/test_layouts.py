import pytest
import torch

import bytelatent as bl
from tests.helpers import debug_config, losses_and_gradients, on_ranks
from tests.parallel.layouts import assert_all_match_one_process
from tests.posttrain.runs import tiny

AXES = ["dp_replicate=1", "tp_size=2", "cp_size=2 ulysses_size=1", "pp_size=2"]


@pytest.mark.slow
def test_each_axis_trains_mixers_sinks_and_further_tokens_as_one_process_does(tmp_path):
    cases = [(model, layout) for model in ("recurrent", "gpt_oss", "mtp") for layout in AXES]
    cases += [("recurrent", "full_activation_checkpointing=true"), ("mamba_groups", "tp_size=2")]
    cases += [("mamba_groups", "cp_size=2"), ("gpt_oss", "cp_size=2"), ("gpt_oss", "ep_size=2")]
    cases += [("mtp", "ep_size=2"), *(("mtp_heads", layout) for layout in AXES[1:])]
    assert_all_match_one_process(2, cases, tmp_path, steps=3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_axes_together_and_compiled_blocks(tmp_path):
    cases = [(model, "tp_size=2 cp_size=2") for model in ("recurrent", "gpt_oss", "mtp")]
    cases += [("gpt_oss", "tp_size=2 ep_size=2"), ("mtp", "pp_size=2 ep_size=2")]
    cases += [("recurrent", "tp_size=2 compile=true selective_activation_checkpointing=true")]
    assert_all_match_one_process(4, cases, tmp_path, steps=3)


@pytest.mark.slow
def test_pairs_go_through_mixers_on_context_ranks(tmp_path):
    settings = ["model.mixers=[mamba2,hawk]", "model.n_layers=2", "eval=none"]
    _, expected = losses_and_gradients(tiny("simpo", tmp_path / "one", *settings), steps=1)
    config = tiny("simpo", tmp_path / "two", *settings, "distributed.cp_size=2")
    _, found = on_ranks(2, losses_and_gradients, config, 1)[0]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_ranks_that_cannot_share_out_a_mixers_heads_are_refused(tmp_path):
    settings = ["model.mixers=[mamba2]", "model.part_options.mamba2.n_heads=3"]
    config = debug_config(tmp_path, *settings, "distributed.cp_size=2", "launcher.gpus_per_node=2")
    with pytest.raises(bl.UserError, match=r"does not divide model.part_options.mamba2.n_heads=3"):
        bl.launch(config)
