import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import bytelatent as bl
from tests.helpers import column, debug_config, fit, on_ranks, run_here
from tests.studies.conftest import BRIEFLY

YARN = "model.rope_scaling={rope_type:yarn,factor:4}"
NEW_TOKENS = ("data.added_tokens=[quux,'def frob']", "data.added_special_tokens=['<|tool|>']")
STILL = (*BRIEFLY, "steps=1")  # The first update has a rate of 0.


def export(run, out):
    run_here("export", f"model_path={run}", f"out={out}")
    return transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)


@pytest.mark.slow
def test_smollm2_extended_and_with_new_tokens_is_what_transformers_loads(tmp_path):
    batch = ["data.batch_size=1", "data.global_batch_size=1", "optim.warmup=0", "optim.lr=1e-5"]
    origin = ["init_from=HuggingFaceTB/SmolLM2-135M", "model.rope_theta=5e5"]
    fit(debug_config(tmp_path / "run", *STILL, *batch, *origin, YARN, *NEW_TOKENS))
    theirs = export(tmp_path / "run", tmp_path / "out")
    assert (theirs.config.vocab_size, theirs.config.max_position_embeddings) == (49155, 32768)
    assert theirs.config.rope_parameters["rope_theta"] == 5e5
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = tokenizer("<|tool|>def frob(x): return quux. " * 20, return_tensors="pt").input_ids
    assert {49152, 49153, 49154} <= set(ids[0].tolist())
    # These logits reach 42, where fp32's rounding alone moves transformers' own by 2e-4.
    ours = bl.load(tmp_path / "run")
    ours._decoder.double()
    with torch.no_grad():
        error = (ours.logits(ids) - theirs.double()(ids).logits).abs().max()
    print(f"The largest difference is {error:.2g}.")
    assert error < 1e-4


def test_new_rows_start_as_the_mean_of_their_pieces_and_the_run_resumes(parent, tmp_path):
    export(parent, tmp_path / "before")
    settings = (*BRIEFLY, f"init_from={parent}", YARN, *NEW_TOKENS, "steps=2", "stop.every_steps=1")
    fit(debug_config(tmp_path / "run", *settings, "model.vocab_multiple_of=8"))
    theirs = export(tmp_path / "run", tmp_path / "after")
    before, after = (load_file(tmp_path / f"{x}/model.safetensors") for x in ("before", "after"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "before")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert torch.equal(after[name][:260], before[name]) and len(after[name]) == 264
        for row, text in enumerate(["quux", "def frob", "<|tool|>"], 260):
            pieces = tokenizer.encode(text, add_special_tokens=False)
            torch.testing.assert_close(after[name][row], before[name][pieces].mean(0))
    ids = torch.randint(264, (1, 200))
    ours = bl.load(tmp_path / "run")
    torch.testing.assert_close(ours.logits(ids), theirs(ids).logits, atol=1e-4, rtol=0)
    assert ours._model.tokenizer.encode("quux<|tool|>")[0] == 260
    assert 262 not in ours._model.tokenizer.encode("quux<|tool|>")
    fit(debug_config(tmp_path / "run", *settings, "model.vocab_multiple_of=8"))
    assert column(tmp_path / "run", "step") == [1, 2]


@pytest.mark.slow
def test_new_rows_are_the_same_on_two_ranks(parent, tmp_path):
    settings = (*BRIEFLY, f"init_from={parent}", "data.added_tokens=[self,return]", "steps=3")
    fit(debug_config(tmp_path / "one", *settings))
    on_ranks(2, fit, debug_config(tmp_path / "two", *settings, "distributed.tp_size=2"))
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-5)


def test_an_experiments_surgery_takes_effect_and_a_presets_keys_do_not(parent, tmp_path):
    def model(text, *overrides):
        (file := tmp_path / "mine.yaml").write_text(text)
        origin = [f"init_from={parent}", f"dump_dir={tmp_path}/run"]
        return bl.load_config([f"+experiment={file}", *origin, *overrides]).model

    body = "defaults: [debug, _self_]\nmodel: {rope_theta: 5e5, rope_scaling: %s}"
    longer = model(body % "{rope_type: linear, factor: 2}")
    assert (longer.rope_theta, longer.rope_scaling.factor, longer.max_seqlen) == (5e5, 2, 128)
    assert model(body % "null", "model.rope_theta=7").rope_theta == 7
    assert model("defaults: [debug, {override /model: llama3_1b}]").rope_scaling is None
    assert model("defaults: [debug, _self_]\nmodel: {dim: 96, rope_theta: 9}").rope_theta == 1e4
    stored = json.dumps(debug_config(tmp_path, "model.rope_theta=9").model_dump())
    assert model(stored).rope_theta == 1e4


def test_yarn_on_the_full_layers_leaves_those_with_a_window_alone(tmp_path):
    windows = ["model.sliding_window=8", "model.window_pattern=SF"]
    fit(debug_config(tmp_path / "base", *STILL, *windows))
    origin, ids = f"init_from={tmp_path}/base", torch.randint(260, (1, 64))
    fit(debug_config(tmp_path / "full", *STILL, origin, YARN.replace("model", "model.full_layers")))
    fit(debug_config(tmp_path / "all", *STILL, origin, YARN))

    def blocks_outputs(run):
        outputs, model = [], bl.load(tmp_path / run)
        for block in model._decoder.layers.values():
            block.attention.register_forward_hook(lambda _, __, output: outputs.append(output))
        model.logits(ids)
        return [each[0] if isinstance(each, tuple) else each for each in outputs]

    base, full, everywhere = map(blocks_outputs, ("base", "full", "all"))
    assert torch.equal(full[0], base[0]) and not torch.allclose(everywhere[0], base[0])
    assert not torch.allclose(full[1], base[1])
    with pytest.raises(bl.UserError, match="the nearest, olmo3, cannot have"):
        export(tmp_path / "full", tmp_path / "out")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.sliding_window=16", "decides the architecture"),
        ("model.vocab_size=300", "decides the architecture"),
        ("model.vocab_multiple_of=128", "cannot pad"),
        ("model.full_layers.rope_theta=5", "needs layers with a window"),
        ("data.added_tokens=[xy] lora.rank=2", "lack the rows"),
        ("data.added_tokens=[ab] data.added_special_tokens=[ab]", "is a special token"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused(overrides, message, parent, tmp_path):
    with pytest.raises(bl.UserError, match=message):
        debug_config(tmp_path, f"init_from={parent}", *overrides.split())


@pytest.mark.parametrize(
    ("token", "message"), [("café", "would decode"), ("é", "would decode"), ("the", "already")]
)
def test_a_token_that_would_not_be_new_or_not_come_back_is_refused(token, message, tmp_path):
    tokenizer = "data.tokenizer={name:tiktoken,path:'embedded://bpe-1792'}"
    with pytest.raises(bl.UserError, match=message):
        fit(debug_config(tmp_path, tokenizer, f"data.added_tokens=['{token}']"))
