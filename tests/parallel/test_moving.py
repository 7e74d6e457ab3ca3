"""Checkpoints, validation and inference across layouts."""

import shutil

import pytest
import torch
import transformers

import bytelatent as bl
from bytelatent.commands.evaluating import evaluate
from bytelatent.commands.model_commands import export
from bytelatent.config.commands import ExportCommand, load_eval_command
from bytelatent.core.shards import local_shard
from bytelatent.pretrained import loading
from bytelatent.system.files import read_rows
from tests.helpers import column, debug_config, fit, on_ranks, run_app
from tests.parallel.layouts import MODELS, spelt
from tests.pretrained.families import random_model

TP_AND_PP = spelt("tp_size=2 pp_size=2")
TOKENS = torch.arange(40).view(2, 20)


def figures(folder):
    return bl.Run(folder).evals.set_index(["step", "task", "metric"])["value"].to_dict()


def fit_each(configs):
    for config in configs:
        fit(config)


def test_a_run_moves_from_tp_and_pp_to_fsdp_to_one_process_and_back(tmp_path):
    def config(name, *overrides):
        settings = [*MODELS["bloom"].split(), "steps=8", "checkpoint.eval.every=2"]
        settings += ["data.batch_size=4", "data.load_async=false", "eval.validation.max_steps=1"]
        return debug_config(tmp_path / name, *settings, "probe_freq=2", *overrides)

    stop = "stop.every_steps=2"
    fit(config("unbroken"))
    on_ranks(4, fit, config("moved", stop, *TP_AND_PP, "eval.generator.tp_size=2"))
    shutil.copytree(tmp_path / "moved", tmp_path / "direct")
    fit(config("direct"))
    on_ranks(2, fit, config("moved", stop))
    fit(config("moved", stop))
    on_ranks(4, fit, config("moved", *spelt("tp_size=2 cp_size=2 ulysses_size=1")))

    def probes(name):
        rows = read_rows(tmp_path / name / "probes.jsonl")
        return {(row["step"], row["kind"], row["name"]): row["rms"] for row in rows}

    for name in ("moved", "direct"):
        assert column(tmp_path / name) == pytest.approx(column(tmp_path / "unbroken"), abs=1e-4)
        assert figures(tmp_path / name) == pytest.approx(figures(tmp_path / "unbroken"), abs=1e-4)
        assert column(tmp_path / name, "tokens") == column(tmp_path / "unbroken", "tokens")
    assert probes("moved") == pytest.approx(probes("unbroken"), rel=1e-2, abs=1e-4)


def copies_after_training(config):
    with bl.Trainer(config) as trainer:
        losses = [trainer.step()["loss"] for _ in range(10)]
        return losses, {n: local_shard(p.detach()) for n, p in trainer.model.named_parameters()}


@pytest.mark.slow
def test_in_bf16_with_dropout_copies_stay_equal_and_a_resume_is_bit_for_bit(tmp_path):
    def config(name, *overrides):
        noise = "model={embedding_dropout:0.1,attention_dropout:0.1,residual_dropout:0.1}"
        settings = [*MODELS["bloom"].split(), noise, "distributed.model_dtype=bf16", "eval=none"]
        settings += ["data.batch_size=4", "data.load_async=false"]
        return debug_config(tmp_path / name, *settings, *TP_AND_PP, "steps=10", *overrides)

    (losses, first), (_, its_peer), (_, last), _ = on_ranks(4, copies_after_training, config("a"))
    copied = [name for name in first if "norm" in name or name.endswith(("out.bias", "down.bias"))]
    assert len(copied) == 14
    assert all(torch.equal(first[name], its_peer[name]) for name in copied)
    assert torch.equal(first["embedding.weight"], last["embedding.weight"])
    on_ranks(4, fit_each, [config("b", "stop.every_steps=6"), config("b")])
    assert column(tmp_path / "b") == losses


@pytest.mark.slow
def test_the_tiny_bloom_job_trains_on_megatrons_files_and_exports(public_data, tmp_path):
    data = [f"data.root_dir={public_data}/megatron", "model.vocab_size=5000"]
    data += ["data.sources={meg-gpt2-openwebtext_text_document:1}", "async_eval_gpus=null"]
    base = ["+experiment=bloom_3d", "+scale=tiny", "eval.harness.tasks=[]", "optim.lr=3e-3"]
    on_ranks(4, fit, bl.load_config([*base, *data, *TP_AND_PP, f"dump_dir={tmp_path}/run"]))
    fit(bl.load_config([*base, *data, f"dump_dir={tmp_path}/one"]))
    assert column(tmp_path / "run") == pytest.approx(column(tmp_path / "one"), abs=1e-4)
    assert column(tmp_path / "run")[-1] < column(tmp_path / "run")[0] - 0.1
    assert len(figures(tmp_path / "run")) == 2
    export(ExportCommand(model_path=f"{tmp_path}/run", out=f"{tmp_path}/out"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(theirs) is transformers.BloomForCausalLM
    torch.testing.assert_close(theirs(TOKENS).logits, bl.load(tmp_path / "run").logits(TOKENS))


def test_sharded_evaluation_gives_the_same_scores_and_samples(finished_run, tmp_path):
    """Three documents leave the two data ranks unequal work."""
    base = [f"model_path={finished_run.path}", "eval=embedded", "eval.harness.limit=3"]
    base += ["eval.validation.max_steps=1"]
    layouts = {"one": [], "both": spelt("tp_size=2 fsdp_type=full_shard")}
    commands = [
        load_eval_command([*base, f"dump_dir={tmp_path / name}", *layout])
        for name, layout in layouts.items()
    ]
    evaluate(commands[0])
    on_ranks(4, evaluate, commands[1])
    assert len(figures(tmp_path / "one")) == 7
    assert figures(tmp_path / "both") == pytest.approx(figures(tmp_path / "one"), rel=1e-5)
    assert read_rows(tmp_path / "both/samples.jsonl") == read_rows(tmp_path / "one/samples.jsonl")


def what_each_layout_gives(folders, layouts):
    outcomes = []
    for folder in folders:
        for layout in layouts:
            lm = bl.load(folder, tokenizer={"name": "bytes"}, **layout)
            weights = list(lm._decoder.parameters())
            share = sum(local_shard(w).numel() for w in weights) / sum(w.numel() for w in weights)
            texts = lm.generate(["a", "longer"], max_new_tokens=6, temperature=1.0, seed=1)
            outcomes.append((share, lm.logits(TOKENS), texts))
    return outcomes


def assert_halves_match_the_whole(families, layouts, most_held, tmp_path):
    folders = [tmp_path / family for family in families]
    for folder in folders:
        random_model(folder.name).save_pretrained(folder)
    expected = what_each_layout_gives(folders, [{}] * len(layouts))
    for outcomes in on_ranks(2, what_each_layout_gives, folders, layouts):
        for (share, logits, texts), (_, their_logits, their_texts) in zip(
            outcomes, expected, strict=True
        ):
            assert share < most_held
            assert texts == their_texts
            torch.testing.assert_close(logits, their_logits, rtol=0, atol=1e-4)


def test_imported_models_give_the_same_logits_and_text_in_halves(tmp_path):
    layouts = [{"tp_size": 2}, {"fsdp_type": "full_shard"}]
    assert_halves_match_the_whole(["bloom", "gpt2", "phi3"], layouts, 0.6, tmp_path)


def shards_when_so_much_is_free(folder, sizes):
    shards = []
    for size in sizes:
        loading.free_memory_bytes = lambda device, size=size: size
        stored, config = bl.load(folder)._stored, bl.load(folder)._config
        shards.append(loading.lay_out(stored, config, loading.World.join()).layout.shards)
    return shards


def test_a_model_is_sharded_for_inference_only_if_a_copy_would_not_fit(finished_run):
    assert on_ranks(2, shards_when_so_much_is_free, finished_run.path, [1e9, 1e6]) == [[1, 2]] * 2


@pytest.mark.slow
def test_the_commands_run_under_tensor_parallelism(finished_run, tmp_path):
    arguments = [f"model_path={finished_run.path}", "max_new_tokens=20", "temperature=1", "seed=3"]
    alone = run_app("generate", *arguments, stdin="def")
    shared = run_app("generate", *arguments, "distributed.tp_size=2", ranks=2, stdin="def")
    assert shared.stdout == alone.stdout
    assert "torchrun" in run_app("generate", *arguments, "tp_size=2", status=2).stderr
    fit(debug_config(tmp_path, "async_eval_gpus=2", "eval.generator.tp_size=2"))
    assert figures(tmp_path) == pytest.approx(figures(finished_run.path), rel=1e-5)
