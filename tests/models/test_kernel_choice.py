import pytest

from bytelatent.models.ops.fastest import choose_kernel
from bytelatent.parallel.world import World
from bytelatent.run import attention_choice
from tests.helpers import debug_config


@pytest.mark.parametrize(
    ("cudnn", "flash", "expected"),
    [(0.0, 0.0, "cudnn"), (1.0, 0.95, "cudnn"), (1.0, 0.8, "flash")],
)
def test_only_a_clearly_faster_kernel_replaces_the_preferred_one(cudnn, flash, expected):
    assert choose_kernel({"cudnn": cudnn, "flash": flash}) == expected


def choose(monkeypatch, folder, winner, *overrides):
    """What a run chooses if all kernels tie but the `winner`."""

    def time_kernels(config, mask, dtype, names):
        return {name: 0.5 if name == winner else 1.0 for name in names}

    monkeypatch.setattr(attention_choice, "time_kernels", time_kernels)
    monkeypatch.setattr(attention_choice, "compiles_for_gpu", lambda: True)
    config = debug_config(folder, "distributed.model_dtype=bf16", *overrides)
    chosen = attention_choice.fastest_by_window(config, config.model, World.alone())
    attention_choice.record_attention(config, config.model, World.alone(), chosen)
    return chosen


@pytest.mark.parametrize(("masks", "expected"), [(False, "cudnn"), (True, "flex_attention")])
def test_a_tie_goes_to_the_kernel_that_suits_the_mask(masks, expected, tmp_path, monkeypatch):
    assert choose(monkeypatch, tmp_path, None, f"data.doc_masking={masks}") == {None: expected}


def test_a_resume_keeps_its_kernel_until_its_shapes_change(tmp_path, monkeypatch):
    assert choose(monkeypatch, tmp_path, "flash") == {None: "flash"}
    assert choose(monkeypatch, tmp_path, "cudnn") == {None: "flash"}
    assert choose(monkeypatch, tmp_path, "cudnn", "data.seq_len=24") == {None: "cudnn"}
