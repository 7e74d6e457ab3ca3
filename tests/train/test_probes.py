import json

import pytest
import torch

import bytelatent as bl
from bytelatent.system.files import read_rows
from scripts.bench.peer import our_batches
from tests.helpers import as_witness, column, debug_config, fit, on_ranks
from tests.parallel.layouts import config_of
from tests.posttrain.runs import tiny


@pytest.mark.parametrize("model", ["llama", "gemma2", "bloom"])
def test_the_entropy_is_that_of_transformers_attention_weights(model, tmp_path):
    config = config_of(tmp_path, model, "data.doc_masking=false").model_copy(
        update={"probe_freq": 1}
    )
    with bl.Trainer(config) as trainer:
        witness, shape = as_witness(trainer.model), trainer.model.config
        trainer.step()
    [batch] = our_batches(config, 1)
    width, groups = shape.head_width, shape.n_heads // shape.kv_heads
    places = (2 * torch.arange(width) + 1) * 64 // (2 * width)
    found = bl.Run(tmp_path).probes.query("kind == 'attention_entropy'")["mean"].tolist()
    for entropy, weights in zip(
        found, witness(batch.tokens, output_attentions=True).attentions, strict=True
    ):
        by_group = torch.special.entr(weights).sum(-1).unflatten(1, (-1, groups))
        expected = by_group[:, :, torch.arange(width) % groups, places].mean()
        assert entropy == pytest.approx(expected.item(), abs=1e-4)


def fit_each(configs):
    for config in configs:
        fit(config)


@pytest.mark.slow
def test_every_layout_gives_the_same_probes(tmp_path):
    layouts = ["", "tp_size=2", "cp_size=2 ulysses_size=1", "pp_size=2", "dp_replicate=1"]
    short = {"probe_freq": 1, "steps": 1}
    configs = [config_of(tmp_path / str(n), "llama", x) for n, x in enumerate(layouts)]
    configs = [config.model_copy(update=short) for config in configs]
    fit(configs[0]), on_ranks(2, fit_each, configs[1:])
    tables = [bl.Run(c.dump_dir).probes.set_index(["kind", "name"]).sort_index() for c in configs]
    for table in tables[1:]:
        assert table.index.equals(tables[0].index)
        assert (table - tables[0]).abs().max().max() < 1e-4


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [
        ("debug", "model.attention_dropout=0.1 model.residual_dropout=0.1"),
        ("sft", "lora={rank:2,dropout:0.1,local_layers:2,local_lr:0.01}"),
        ("diffusion_gemma_gsm8k", ""),
        ("blt_1b", "model.blt.patcher={rule:static,patch_size:4}"),
    ],
)
def test_probing_changes_no_bit_of_a_run(experiment, settings, tmp_path):
    for name, probes in (("plain", "null"), ("probed", 1)):
        fit(tiny(experiment, tmp_path / name, f"{settings} steps=3 probe_freq={probes}"))
    assert column(tmp_path / "probed") == column(tmp_path / "plain")
    entropies = bl.Run(tmp_path / "probed").probes.query("kind == 'attention_entropy'")["mean"]
    assert entropies.between(0, 4.86).all() and len(entropies) >= 3 * 4


def test_only_the_chosen_rank_is_profiled_and_its_time_is_accounted_for(tmp_path):
    chosen = "profiling={run:true,ranks:[1],mem_warmup:0,profile_warmup:1,profile_steps:1}"
    config = debug_config(tmp_path, chosen, "steps=2", "eval=none")
    with pytest.raises(bl.UserError, match="counts from 0"):
        fit(config)
    on_ranks(2, fit, config)
    assert sorted(path.name.partition(".")[0] for path in tmp_path.glob("profiling/*")) == [
        "memory-steps1-2-rank1",
        "summary-steps2-2-rank1",
        "trace-steps2-2-rank1",
    ]
    summary = json.loads((tmp_path / "profiling/summary-steps2-2-rank1.json").read_text())
    assert all(
        summary["kinds"][kind] > 0 for kind in ("matmul", "attention", "communication", "optimizer")
    )
    held, parameters = (
        read_rows(tmp_path / "profiling/memory-steps1-2-rank1.jsonl")[0],
        bl.Report(tmp_path).table["parameters"].item(),
    )
    assert held["weights_bytes"] == held["gradients_bytes"] == 4 * parameters / 2
    assert "Where the time goes" in (tmp_path / "report.html").read_text()


def test_the_entropy_is_of_the_stream_that_the_residual_scalars_make(tmp_path):
    with bl.Trainer(debug_config(tmp_path, "probe_freq=1", "model.residual_scalars=true")) as run:
        for block in run.model.blocks.values():
            for scalar in block.scalars.parameters():
                scalar.data.zero_()
        run.step()
    # Every query is then 0, so attention is even, and alike in all layers.
    found = bl.Run(tmp_path).probes.query("kind == 'attention_entropy'")["mean"].tolist()
    assert found == pytest.approx([found[0]] * len(found), abs=1e-6)
