"""What vLLM, llama.cpp and transformers 4.57 look for in an export, which 5 does not check."""

import json

import pytest
import transformers

import bytelatent as bl
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.pretrained.export import export
from bytelatent.pretrained.hf.reader_limits import unfollowed_settings
from bytelatent.pretrained.hf.settings import read_settings, write_settings
from bytelatent.pretrained.hf.tokenizer_export import export_tokenizer
from bytelatent.pretrained.locate import locate
from tests.blt.conftest import random_blt
from tests.helpers import debug_config, fit
from tests.pretrained.families import CASES, assert_same_logits, random_model, reload
from tests.pretrained.small_tokenizers import CHATML, TEXTS, byte_level, sentencepiece_model


def model_of(case, **changes):
    kind, settings = CASES[case]
    theirs = transformers.AutoConfig.for_model(kind, **(settings | changes))
    return read_settings(json.loads(theirs.to_json_string()), case)


def json_in(folder, name="tokenizer_config.json"):
    return json.loads((folder / name).read_text())


def exported(folder):
    export(locate(folder), out := folder.with_name("out"), "fp32", 1e9, check=True)
    return out


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("deepseek_v3", {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}),
        ("minimax_m2", {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 6}),
        ("gpt2", {"n_ctx": 70}),
    ],
)
def test_keys_that_only_servers_read_are_written(case, keys):
    assert write_settings(model_of(case)).items() >= keys.items()


def test_a_blts_rope_is_where_transformers_4_reads_it():
    settings = write_settings(read_settings(random_blt().config.to_dict(), "blt"))
    sections = ("encoder_config", "decoder_config", "global_config", "patcher_config")
    assert [settings[name]["rope_theta"] for name in sections] == [91, 731, 53, 17]


@pytest.mark.parametrize(
    ("changes", "more_keys"),
    [
        ({}, set()),
        ({"factor": 4.0}, set()),
        ({"factor": 9.0}, {"factor"}),
        ({"attention_factor": 1.3}, {"factor", "attention_factor"}),
    ],
)
def test_longrope_has_three_keys_unless_its_amplitude_needs_more(changes, more_keys, tmp_path):
    random_model("phi3").save_pretrained(folder := tmp_path / "in")
    config = json_in(folder, "config.json")
    config["rope_parameters"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    scaling = json_in(out := exported(folder), "config.json")["rope_scaling"]
    assert scaling.keys() == {"type", "short_factor", "long_factor"} | more_keys
    assert_same_logits(bl.load(out), reload(folder))


@pytest.mark.parametrize(
    ("case", "changes", "expected"),
    [
        ("llama3", {}, {}),
        ("bloom", {}, {}),
        ("minimax_m2", {}, {}),
        ("mistral", {}, {"llama.cpp": ["sliding_window"]}),
        ("mistral", {"sliding_window": 96}, {}),
        ("gpt2", {}, {"llama.cpp": ["activation_function", "n_inner"]}),
        ("gemma2", {}, {"llama.cpp": ["rope_theta", "query_pre_attn_scalar"]}),
        ("qwen3_moe", {"decoder_sparse_step": 1}, {}),
        ("qwen2_moe", {}, {"llama.cpp": ["mlp_only_layers"]}),
        (
            "deepseek_v3 without a query latent",
            {"rms_norm_eps": 1e-6},
            {"vLLM": ["rope_interleave"], "llama.cpp": ["rope_interleave", "q_lora_rank"]},
        ),
    ],
)
def test_settings_that_a_reader_passes_over_are_named(case, changes, expected):
    model = model_of(case, **changes)
    assert unfollowed_settings(model, write_settings(model)) == expected


def test_an_export_warns_of_them(tmp_path, caplog):
    random_model("mistral").save_pretrained(tmp_path / "in")
    exported(tmp_path / "in")
    assert "llama.cpp does not follow this model's sliding_window" in caplog.text


@pytest.fixture
def gemma(tmp_path):
    """With both tokenizer.json and tokenizer.model, and a token that only the former has."""
    random_model("gemma2").save_pretrained(folder := tmp_path / "in")
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(add_dummy_prefix=False))
    export_tokenizer(load_tokenizer("sentencepiece", folder), True, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_end|>"]})
    tokenizer.save_pretrained(folder)
    return folder


def test_sentencepieces_model_goes_through_training_to_the_export(gemma, tmp_path):
    settings = [f"init_from={gemma}", "steps=1", "eval=none", "data.load_async=false"]
    fit(debug_config(tmp_path / "run", *settings, "data.add_bos=false"))
    out = exported(tmp_path / "run")
    assert (out / "tokenizer.model").read_bytes() == (gemma / "tokenizer.model").read_bytes()
    config = json_in(out)
    assert config["added_tokens_decoder"]["296"]["content"] == "<|im_end|>"
    assert (config["add_bos_token"], config["add_prefix_space"]) == (False, False)
    # transformers 4 fails on 5's name for this list.
    assert config["additional_special_tokens"] == ["<|im_end|>"]
    assert "extra_special_tokens" not in config


@pytest.mark.parametrize("content", [b"IQ== 0\nIg== 1\n", sentencepiece_model(290)], ids=len)
def test_a_tokenizer_model_of_other_tokens_is_left_out(content, gemma):
    (gemma / "tokenizer.model").write_bytes(content)
    assert not (exported(gemma) / "tokenizer.model").exists()


@pytest.mark.parametrize(
    ("case", "splits_digits", "expected"),
    [
        ("phi3", True, "GPT2Tokenizer"),
        ("gpt2", False, "GPT2Tokenizer"),
        ("llama", True, "PreTrainedTokenizerFast"),
    ],
)
def test_the_tokenizers_class_is_kept_where_the_tokens_are(case, splits_digits, expected, tmp_path):
    random_model(case).save_pretrained(folder := tmp_path / "in")
    (original := byte_level(splits_digits)).save_pretrained(folder)
    settings = json_in(folder) | {"tokenizer_class": "GPT2Tokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    out = exported(folder)
    assert json_in(out)["tokenizer_class"] == expected
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert theirs.get_vocab() == original.get_vocab()
    assert theirs.encode(TEXTS[0]) == original.encode(TEXTS[0])


def test_the_template_in_use_is_the_only_one(tmp_path):
    random_model("llama").save_pretrained(folder := tmp_path / "in")
    byte_level().save_pretrained(folder)
    settings = json_in(folder) | {"chat_template": "The base's."}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHATML, "utf-8-sig")
    out = exported(folder)
    assert "chat_template" not in json_in(out)
    assert (out / "chat_template.jinja").read_bytes() == CHATML.encode()
