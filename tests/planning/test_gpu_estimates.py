"""The estimate, against peaks that scripts.bench.gpu_memory has found on the emulated H100."""

import pytest

from bytelatent.commands.planning import size_up
from bytelatent.config.commands import load_plan_command
from bytelatent.config.layouts import arrange
from bytelatent.planning.headroom import spend_headroom
from bytelatent.run.setting import setting_of


@pytest.mark.parametrize(
    ("experiment", "emulated_gib"),
    [
        ("debug", 0.069),  # Nearly all of it is cuBLAS's workspaces.
        ("blt_1b", 44.74),  # Its tables are larger than all of its blocks.
        ("orm", 4.37),  # It forms no logits.
        ("grpo", 8.20),  # It holds a reference and a sampler.
        ("distill", 6.88),  # It holds a teacher, and a chunk of both models' logits.
        ("online_dpo", 9.01),  # A row has two completions.
    ],
)
def test_the_estimate_is_within_a_tenth(experiment, emulated_gib):
    plan = size_up(*load_plan_command([f"+experiment={experiment}"]))
    assert plan["memory_gib"] == pytest.approx(emulated_gib, rel=0.1)


@pytest.mark.parametrize(("gradient_dtype", "reduces_each"), [("fp32", False), ("bf16", True)])
def test_gradients_add_up_unreduced_only_in_fp32(gradient_dtype, reduces_each):
    overrides = ["+experiment=debug", f"distributed.gradient_dtype={gradient_dtype}"]
    config, _ = load_plan_command([*overrides, "model.vocab_size=512"])
    setting = spend_headroom(setting_of(arrange(config, 8)), device_bytes=80e9)
    assert setting.distributed.reduce_each_microbatch is reduces_each
