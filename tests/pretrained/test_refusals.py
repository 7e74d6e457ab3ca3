import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import bytelatent as bl
from bytelatent.pretrained.export import export
from bytelatent.pretrained.hf.settings import write_settings
from bytelatent.pretrained.locate import locate
from tests.helpers import random_decoder
from tests.pretrained.families import random_model


@pytest.fixture
def folder(tmp_path):
    random_model("mistral").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"architectures": ["MistralForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"attention_bias": True}, "attention_bias"),
        ({"brand_new_scale": 2.0}, "brand_new_scale"),
        ({"hidden_act": "mish"}, "hidden_act=mish"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type dynamic"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2, "skew": 1}}, "skew"),
        ({"num_hidden_layers": 4}, "no tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "no place for: model.layers.2"),
        ({"intermediate_size": 38}, r"has the shape \[37, 48\]"),
        ({"tie_word_embeddings": True}, "lm_head.weight"),
    ],
)
def test_a_config_that_cannot_be_followed_is_named(changes, message, folder):
    change_config(folder, **changes)
    with pytest.raises(bl.UserError, match=message):
        bl.load(folder)


def test_a_missing_tensor_and_a_truncated_file_are_named(folder):
    path = folder / "model.safetensors"
    tensors = load_file(path)
    del tensors["model.norm.weight"]
    save_file(tensors, path)
    with pytest.raises(bl.UserError, match=r"no tensor model\.norm\.weight"):
        bl.load(folder)
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(bl.UserError, match=r"model\.safetensors is cut short"):
        bl.load(folder)


def test_only_text_needs_a_tokenizer(folder):
    assert bl.load(folder).logits([[1, 2]]).shape == (1, 2, 300)
    with pytest.raises(bl.UserError, match="has no tokenizer"):
        bl.load(folder).generate(["a"])
    assert bl.load(folder, tokenizer={"name": "bytes"}).generate(["a"], max_new_tokens=9) != [""]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_runs_from_a_hub_folder(folder, tmp_path):
    (folder / "custom.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    change_config(folder, auto_map={"AutoModelForCausalLM": "custom.Model"})
    export(locate(folder), tmp_path / "out", "fp32", 1e9, check=True)
    (folder / "model.safetensors").unlink()
    torch.save(Payload(tmp_path / "ran"), folder / "pytorch_model.bin")
    with pytest.raises(bl.UserError, match="pickled weights"):
        bl.load(folder)
    assert not (tmp_path / "ran").exists()


def test_a_head_that_differs_from_the_embedding_anywhere_is_not_dropped(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    change_config(folder, tie_word_embeddings=True)
    save_file(tensors, folder / "model.safetensors")
    bl.load(folder)
    tensors["lm_head.weight"][-1] += 1
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(bl.UserError, match=r"no place for: lm_head\.weight"):
        bl.load(folder)


@pytest.mark.parametrize("ids", [[[1], [2, 3]], [[0.5]], "text", [[300]], [1, 2]])
def test_logits_takes_only_rows_of_ids(ids, folder):
    with pytest.raises(bl.UserError, match="token ids from 0 to 299"):
        bl.load(folder).logits(ids)


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_share_factor": 2},
        {"logit_bias": True},
        {"positions": "alibi"},
    ],
)
def test_a_model_that_no_architecture_expresses_names_the_setting(settings):
    with pytest.raises(bl.UserError, match=f"cannot have model.{next(iter(settings))}"):
        write_settings(random_decoder(**settings).config)


def test_a_path_that_holds_no_model_says_so(tmp_path):
    for path, message in [(tmp_path, "holds no model"), (tmp_path / "absent", "no model at")]:
        with pytest.raises(bl.UserError, match=message):
            bl.load(path)
