"""transformers gives an exported reward model's rewards, alone and in a padded batch."""

import json

import pytest
import torch
import transformers

import bytelatent as bl
from bytelatent.pretrained.export import export
from bytelatent.pretrained.locate import locate
from tests.pretrained.families import random_model
from tests.pretrained.small_tokenizers import CHATML, byte_level

QUESTION = [{"role": "user", "content": "Where does the river run?"}]
REPLIES = ["past the mill", "in 1024 days the wheel turns 365 times", "no"]
CHATS = [[*QUESTION, {"role": "assistant", "content": reply}] for reply in REPLIES]
ENDS_AT_TERMINATOR = CHATML.replace("<|im_end|>\n", "<|im_end|>")


def reward_model(folder, pad_token_id=None, **tokenizer):
    """Its special tokens are <|end|>, <|im_start|> and <|im_end|>, with the ids 0, 1 and 2."""
    random_model("llama", eos_token_id=None, max_position_embeddings=256).save_pretrained(folder)
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=1, pad_token_id=pad_token_id
    ).save_pretrained(folder)
    byte_level(**({"chat_template": CHATML} | tokenizer)).save_pretrained(folder)
    return folder


def exported(folder):
    export(locate(folder), out := folder.with_name("out"), "fp32", 1e9, check=True)
    return out


def rewards_in_transformers(folder, chats, side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    batch = tokenizer.apply_chat_template(chats, padding=len(chats) > 1, return_tensors="pt")
    return model(**batch).logits[:, 0].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pad_token": "<|end|>"},
        {"pad_token": "<|end|>", "eos_token": "<|im_end|>"},
        {"pad_token": "<|im_end|>", "chat_template": ENDS_AT_TERMINATOR},
        {"pad_token_id": 0},
        {"pad_token_id": 0, "pad_token": "<|im_start|>"},
        {"pad_token_id": 2, "eos_token": "<|im_end|>", "chat_template": ENDS_AT_TERMINATOR},
        {"pad_token_id": -1},
    ],
    ids=lambda settings: str(settings)[:60],
)
def test_a_padded_batch_gets_our_rewards(settings, tmp_path):
    out = exported(folder := reward_model(tmp_path / "in", **settings))
    ours = pytest.approx(bl.load(folder).rewards([QUESTION] * 3, REPLIES), abs=1e-5)
    assert [rewards_in_transformers(out, [chat])[0] for chat in CHATS] == ours
    assert rewards_in_transformers(out, CHATS, "right") == ours
    assert rewards_in_transformers(out, CHATS, "left") == ours
    assert bl.load(out).rewards([QUESTION] * 3, REPLIES) == ours


def test_an_ordinary_token_does_not_become_the_tokenizers_padding(tmp_path, caplog):
    out = exported(reward_model(tmp_path / "in", pad_token_id=70, pad_token="<|end|>"))
    assert "pad_token_id=70 is an ordinary token" in caplog.text
    assert transformers.AutoTokenizer.from_pretrained(out).pad_token is None


def test_a_tokenizer_with_no_token_to_spare_is_warned_of(tmp_path, caplog):
    folder = reward_model(tmp_path / "in")
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 1, 2]}')
    assert json.loads((exported(folder) / "config.json").read_text())["pad_token_id"] is None
    assert "no token to spare for padding" in caplog.text
