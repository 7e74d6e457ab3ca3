import json
import shutil

import pytest
import torch
import transformers

import bytelatent as bl
from bytelatent.pretrained.export import export
from bytelatent.pretrained.locate import locate
from tests.helpers import column, debug_config, fit, on_ranks, run_app, whole
from tests.pretrained.families import CASES, NEWER, TOKENS, assert_same_logits, random_model, reload

BRIEFLY = ["steps=3", "eval=none", "data.load_async=false", "optim.lr=0.002"]


@pytest.fixture(autouse=True)
def storage_starts_as_nan():
    torch.use_deterministic_algorithms(True)  # which fills empty tensors with it
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("case", CASES | NEWER)
def test_logits_match_after_import_and_after_training_and_export(case, tmp_path):
    theirs = random_model(case)
    theirs.save_pretrained(tmp_path / "in", max_shard_size="40KB")
    assert_same_logits(bl.load(tmp_path / "in"), theirs)

    fit(debug_config(tmp_path / "run", f"init_from={tmp_path}/in", *BRIEFLY))
    export(locate(tmp_path / "run"), tmp_path / "out", "fp32", shard_bytes=50_000, check=True)
    trained, exported = bl.load(tmp_path / "run"), reload(tmp_path / "out")
    assert type(exported) is type(theirs)
    assert_same_logits(trained, exported)
    assert 0.01 < (trained.logits(TOKENS) - theirs(TOKENS).logits).abs().mean() < 1


def starting_weights(config):
    with bl.Trainer(config) as trainer:
        return {name: whole(p) for name, p in trainer.model.named_parameters()}


def from_each(configs):
    return [starting_weights(config) for config in configs]


def test_three_ranks_read_their_own_uneven_shards(tmp_path, finished_run):
    origins = [finished_run.path]
    for case in ("bloom", "gpt2", "phi3"):
        origins.append(tmp_path / case)
        random_model(case).save_pretrained(origins[-1])
    settings = ["data.global_batch_size=6", "eval=none"]
    configs = [debug_config(tmp_path / "run", f"init_from={o}", *settings) for o in origins]
    torch.testing.assert_close(
        on_ranks(3, from_each, configs)[0], from_each(configs), rtol=0, atol=0
    )


def test_bf16_files_give_fp32_masters_and_the_saved_model_is_the_trained_one(tmp_path):
    random_model("qwen3").bfloat16().save_pretrained(tmp_path / "in")
    trainer = bl.Trainer(debug_config(tmp_path / "run", f"init_from={tmp_path}/in", *BRIEFLY))
    trainer.fit()
    assert {p.dtype for p in trainer.model.parameters()} == {torch.float32}
    live = trainer.model(TOKENS, torch.arange(40).expand(2, -1), lambda head, x: head.logits(x))
    assert torch.equal(bl.load(tmp_path / "run").logits(TOKENS), live)


def test_a_run_with_dropout_resumes_exactly_once_its_origin_is_gone(tmp_path):
    random_model("gpt2").save_pretrained(tmp_path / "in")
    settings = [f"init_from={tmp_path}/in", *BRIEFLY]
    fit(debug_config(tmp_path / "unbroken", *settings))
    fit(debug_config(tmp_path / "still", *settings, "model.residual_dropout=0"))
    fit(debug_config(tmp_path / "run", *settings, "stop.every_steps=2"))
    shutil.rmtree(tmp_path / "in")
    fit(debug_config(tmp_path / "run", *settings))
    assert column(tmp_path / "run") == column(tmp_path / "unbroken") != column(tmp_path / "still")


def test_the_origin_wins_over_the_experiment_but_not_over_the_command_line(tmp_path):
    origin = "init_from=HuggingFaceTB/SmolLM2-135M"
    config = debug_config(tmp_path, origin, "model.dim=576", "model.attn_impl=sdpa")
    assert (config.model.n_layers, config.model.attn_impl) == (30, "sdpa")
    assert (config.data.tokenizer.name, config.data.add_bos) == ("hf", False)
    assert debug_config(tmp_path, origin, "data.add_bos=true").data.add_bos
    assert debug_config(tmp_path, origin, "model=smollm2_135m").model.dim == 576
    for override, message in [
        ("model.dim=64", r"model.dim=576 \(not 64\)"),
        ("model={rope_fraction:0.5}", "model.rope_fraction"),
        ("model=llama_1b", "decides the architecture"),
        ("data.tokenizer.name=bytes", "brings its own tokenizer"),
    ]:
        with pytest.raises(bl.UserError, match=message):
            debug_config(tmp_path, origin, override)


def test_the_export_command_writes_what_transformers_loads_alone(tmp_path):
    tokenizer = "data.tokenizer={name:tiktoken,path:'embedded://bpe-1792'}"
    fit(debug_config(tmp_path / "run", tokenizer, *BRIEFLY))
    out = tmp_path / "it's $here"
    result = run_app("export", f"model_path={tmp_path}/run", f"out={out}", "dtype=bf16")
    assert "Verified" in result.stdout
    assert not list(out.glob("*.py"))
    assert "auto_map" not in json.loads((out / "tokenizer_config.json").read_text())
    ids = transformers.AutoTokenizer.from_pretrained(out)(
        "def f(x):", return_tensors="pt"
    ).input_ids
    assert ids[0].tolist() == bl.load(tmp_path / "run")._model.encode_context("def f(x):")
    assert_same_logits(bl.load(out), reload(out))
    error = run_app("export", f"model_path={tmp_path}/run", f"out={out}", status=2).stderr
    assert "exists already" in error


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_greedy_text_equals_transformers(name):
    prompts = ["The capital of France is", "def fibonacci(n):\n", "Once"]
    tokenizer, theirs, expected = transformers.AutoTokenizer.from_pretrained(name), reload(name), []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = theirs.generate(**inputs, max_new_tokens=16, do_sample=False)
        new = tokens[0, inputs.input_ids.shape[1] :]
        expected.append(tokenizer.decode(new, skip_special_tokens=True))
    assert bl.load(name).generate(prompts, max_new_tokens=16, temperature=0.0) == expected


def test_a_model_like_qwen2_keeps_a_tokenizer_that_is_not_qwens(tmp_path):
    tokenizer = "data.tokenizer={name:tiktoken,path:'embedded://bpe-1792'}"
    fit(debug_config(tmp_path / "run", tokenizer, "model.qkv_bias=true", *BRIEFLY))
    export(locate(tmp_path / "run"), tmp_path / "out", "fp32", 1e9, check=True)
    ours, theirs = (
        bl.load(tmp_path / "run"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    assert theirs.encode("in 1000 or 32") == ours._model.encode_context("in 1000 or 32")
    assert_same_logits(ours, reload(tmp_path / "out"))
