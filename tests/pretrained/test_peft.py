"""Adapters that PEFT saved give PEFT's logits, or an error that names what is in the way."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import bytelatent as bl
from bytelatent.pretrained import locate as locating
from bytelatent.pretrained.export import export, export_adapters
from bytelatent.pretrained.locate import locate
from bytelatent.run.preflight import preflight
from tests.posttrain.runs import tiny
from tests.pretrained.families import TOKENS, VOCABULARY, random_model, reload
from tests.pretrained.small_tokenizers import CHATML, byte_level

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

UNTIED, TIED = "llama", "llama3"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for case in (UNTIED, TIED, "gpt2", "bloom", "gemma2", "mixtral"):
        random_model(case).save_pretrained(folder / case)
    return folder


def trained(model, folder, new_tokens=0, **settings):
    """Saves an adapter, every trained value of which has moved."""
    torch.manual_seed(0)
    if new_tokens:
        model.resize_token_embeddings(VOCABULARY + new_tokens, mean_resizing=False)
    config = peft.LoraConfig(**({"r": 2, "target_modules": ["q_proj"]} | settings))
    adapted = peft.get_peft_model(model, config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


def assert_pefts_logits(folder, adapted):
    tokens = TOKENS.clone()
    tokens[:, :3] = torch.tensor([3, 5, adapted.config.vocab_size - 1])
    expected = adapted(tokens).logits
    torch.testing.assert_close(bl.load(folder).logits(tokens), expected, rtol=0, atol=1e-4)


def change_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


ON_THE_VOCABULARY = [
    {},
    {"target_modules": ["q_proj", "lm_head"]},
    {"target_modules": ["embed_tokens"]},
    {"target_modules": ["embed_tokens", "lm_head"]},
    {"modules_to_save": ["lm_head"]},
    {"modules_to_save": ["embed_tokens"]},
    {"modules_to_save": ["embed_tokens", "lm_head"]},
    {"trainable_token_indices": [5, 3]},
    {"trainable_token_indices": {"embed_tokens": [5, 3]}},
    {"trainable_token_indices": {"lm_head": [5, 3]}},
    {"trainable_token_indices": {"embed_tokens": [5, 3], "lm_head": [7]}},
    {"trainable_token_indices": {"embed_tokens": [5, 3], "lm_head": [5, 3]}},
]


@pytest.mark.parametrize("new_tokens", [0, 4])
@pytest.mark.parametrize("base", [UNTIED, TIED, "kept tied"])
@pytest.mark.parametrize("settings", ON_THE_VOCABULARY, ids=str)
def test_an_adapter_may_change_the_embedding_and_the_head(
    settings, base, new_tokens, bases, tmp_path
):
    if base == "kept tied":
        base, settings = TIED, settings | {"ensure_weight_tying": True}
    try:
        adapted = trained(reload(bases / base), tmp_path, new_tokens, **settings)
    except ValueError as error:
        assert "ensure_weight_tying" in str(error)  # PEFT itself refuses tokens that differ.
        return
    saved = load_file(tmp_path / "adapter_model.safetensors")
    wholes = [name for name, tensor in saved.items() if tensor.shape == (304, 48)]
    if base == UNTIED and len(wholes) == 1:  # PEFT has lost the other's new rows.
        with pytest.raises(bl.UserError, match=r"304 tokens .* lacks the \S+ of that size"):
            bl.load(tmp_path)
    else:
        assert_pefts_logits(tmp_path, adapted)


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        (UNTIED, {"bias": "all"}),
        (UNTIED, {"bias": "lora_only"}),
        (UNTIED, {"target_modules": r".*\.[12]\..*_proj", "exclude_modules": ["up_proj"]}),
        (UNTIED, {"layers_to_transform": [0, 2], "modules_to_save": ["norm"]}),
        (UNTIED, {"rank_pattern": {"^model.layers.1.self_attn.q_proj": 6}, "use_rslora": True}),
        *((UNTIED, {"init_lora_weights": n}) for n in ("gaussian", "orthogonal", "mica", "nora")),
        ("gpt2", {"target_modules": ["c_attn", "wte", "wpe"], "bias": "all"}),
        ("bloom", {"target_modules": ["query_key_value", "word_embeddings"], "bias": "all"}),
        ("gemma2", {"target_modules": ["embed_tokens", "lm_head"]}),
    ],
    ids=str,
)
def test_other_settings_give_pefts_logits(base, settings, bases, tmp_path):
    assert_pefts_logits(tmp_path, trained(reload(bases / base), tmp_path, **settings))


def test_a_head_stays_tied_where_the_adapter_keeps_it_so(bases, tmp_path):
    trained(reload(bases / TIED), tmp_path / "both", 4, trainable_token_indices=[303])
    assert locate(tmp_path / "both").model.weight_tying
    adapted = trained(reload(bases / TIED), tmp_path / "head", target_modules=["lm_head"])
    export(locate(tmp_path / "head"), tmp_path / "out", "fp32", 1e9, check=True)
    merged = reload(tmp_path / "out")
    assert not merged.config.tie_word_embeddings
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits, rtol=0, atol=1e-4)


def test_an_adapter_of_the_model_without_its_head_applies(bases, tmp_path):
    model = reload(bases / UNTIED)
    trained(model.model, tmp_path, task_type="FEATURE_EXTRACTION")
    change_settings(tmp_path, base_model_name_or_path=str(bases / UNTIED))
    assert_pefts_logits(tmp_path, model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"task_type": "TOKEN_CLS"}, "task_type=TOKEN_CLS"),
        ({"task_type": "SEQ_CLS"}, "no score.weight"),
        ({"init_lora_weights": "astra"}, "init_lora_weights=astra"),
        ({"init_lora_weights": "lora_ga"}, "init_lora_weights=lora_ga"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights=pissa"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"a_key_of_next_year": True}, "a_key_of_next_year"),
        ({"r": 4}, "rank 2 .* give it 4"),
        ({"target_modules": ["v_proj"]}, "leave it out"),
        ({"exclude_modules": ".*layers.1.*"}, r"layers\.1.* leave it out"),
        ({"layers_to_transform": [0]}, r"layers\.1.* leave it out"),
        ({"lora_alpha": "much"}, "lora_alpha='much'"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": None}, "names no model"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_followed_is_named(changes, message, bases, tmp_path):
    trained(reload(bases / UNTIED), tmp_path)
    change_settings(tmp_path, **changes)
    with pytest.raises(bl.UserError, match=message):
        bl.load(tmp_path)


def test_only_a_wrong_base_is_blamed(bases, tmp_path):
    trained(reload(bases / UNTIED), tmp_path / "dense")
    change_settings(tmp_path / "dense", base_model_name_or_path=str(bases / TIED))
    with pytest.raises(bl.UserError, match="Check its base model"):
        bl.load(tmp_path / "dense")
    trained(reload(bases / "mixtral"), tmp_path / "router", modules_to_save=["gate"])
    with pytest.raises(bl.UserError, match=r"router .* not supported"):
        bl.load(tmp_path / "router")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        bases / UNTIED, num_labels=3
    )
    trained(classifier, tmp_path / "labels", task_type="SEQ_CLS")
    with pytest.raises(bl.UserError, match="classifier with 3 labels"):
        bl.load(tmp_path / "labels")


def test_a_file_with_half_an_adapter_or_none_is_refused(bases, tmp_path):
    trained(reload(bases / UNTIED), tmp_path)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    for kept, message in [("lora_A", "only a part of an adapter"), ("nothing", "no tensors")]:
        save_file({name: each.clone() for name, each in tensors.items() if kept in name}, path)
        with pytest.raises(bl.UserError, match=message):
            bl.load(tmp_path)


def test_the_base_is_taken_at_the_adapters_revision(bases, tmp_path, monkeypatch):
    adapted = trained(reload(bases / UNTIED), tmp_path)
    change_settings(tmp_path, base_model_name_or_path="somebody/model", revision=UNTIED)

    def download(name, files, revision=None):
        return bases / (revision or TIED)

    monkeypatch.setattr(locating, "download", download)
    monkeypatch.setattr("bytelatent.pretrained.hf.files.download", download)
    assert_pefts_logits(tmp_path, adapted)


def test_what_a_lora_run_cannot_hold_is_not_dropped(bases, tmp_path):
    trained(reload(bases / UNTIED), tmp_path / "adapter", trainable_token_indices=[3])
    settings = f"init_from={bases / UNTIED} data.tokenizer.name=bytes data.seq_len=64"
    settings += f" lora.rank=2 lora.targets=[query] lora.load={tmp_path}/adapter"
    with pytest.raises(bl.UserError, match="cannot go on with"):
        bl.Trainer(tiny("sft", tmp_path / "run", settings))
    with pytest.raises(bl.UserError, match="a PEFT adapter already"):
        export_adapters(locate(tmp_path / "adapter"), tmp_path / "out", "fp32")


@pytest.fixture
def chat_base(bases, tmp_path):
    """It ends a text at id 0 or 1, and has a template."""
    shutil.copytree(bases / TIED, folder := tmp_path / "base")
    byte_level(chat_template="The base's.").save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 1]}')
    return folder


def test_the_adapters_tokenizer_serves_in_an_export_and_in_training(chat_base, tmp_path):
    trained(reload(chat_base), adapter := tmp_path / "adapter", 4)
    tokenizer = byte_level(eos_token="<|im_end|>", chat_template=CHATML)
    tokenizer.add_tokens([f"<tool{n}>" for n in range(VOCABULARY + 4 - len(tokenizer))])
    tokenizer.save_pretrained(adapter)

    export(locate(adapter), tmp_path / "out", "fp32", 1e9, check=True)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (exported.eos_token, exported.chat_template) == ("<|im_end|>", CHATML)
    assert exported.get_vocab() == tokenizer.get_vocab()
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 0, 1]
    run = preflight(tiny("sft", tmp_path / "run", f"init_from={adapter}"), ranks=1)
    assert run.corpus.tokenizer.end_ids == [2, 0, 1]


def test_a_run_that_goes_on_from_an_adapter_takes_its_tokenizer(chat_base, tmp_path):
    trained(reload(chat_base), adapter := tmp_path / "adapter")
    byte_level(eos_token="<|im_end|>", chat_template=CHATML).save_pretrained(adapter)
    settings = f"init_from={chat_base} lora.rank=2 lora.load={adapter} data.chat_template=null"
    tokenizer = preflight(tiny("sft", tmp_path / "run", settings), ranks=1).corpus.tokenizer
    assert (tokenizer.eos_id, tokenizer.chat_template) == (2, CHATML)


def test_the_base_supplies_what_the_adapters_tokenizer_lacks(chat_base, tmp_path):
    trained(reload(chat_base), adapter := tmp_path / "adapter")
    (settings := adapter / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    tokenizer = locate(adapter).tokenizer
    assert (tokenizer.eos_id, tokenizer.chat_template) == (2, "The base's.")
    settings.write_text('{"eos_token": "<|im_end|>", "chat_template": "Its own."}')
    assert locate(adapter).tokenizer.chat_template == "Its own."
    settings.write_text('{"eos_token": "<|im_e')
    with pytest.raises(bl.UserError, match=r"tokenizer_config\.json is not a JSON object"):
        _ = locate(adapter).tokenizer


def test_a_tokenizer_that_outgrew_the_model_is_passed_over_aloud(chat_base, tmp_path, caplog):
    trained(reload(chat_base), adapter := tmp_path / "adapter")
    tokenizer = byte_level()
    tokenizer.add_tokens([f"<tool{n}>" for n in range(VOCABULARY)])
    tokenizer.save_pretrained(adapter)
    assert locate(adapter).tokenizer.fingerprint == locate(chat_base).tokenizer.fingerprint
    assert "so the base's is used" in caplog.text
