"""Runs that start from a Hugging Face model with a chat template."""

import pytest
import torch
import transformers

import bytelatent as bl
from bytelatent.objectives.config import OrmConfig
from bytelatent.pretrained.export import export
from bytelatent.pretrained.locate import locate
from bytelatent.run.lora.terminators import untrained_rows
from tests.data.chats import END, EOS, TAGGED, said, their_tokenizer
from tests.helpers import fit
from tests.posttrain.runs import source, tiny

ASK = [said("user", "the moon")]
REPLIES = ["the tide is high", "low"]


def save_model(folder, tokenizer, is_tied=True, change=lambda weight: None):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=128,
        initializer_range=0.1,
        tie_word_embeddings=is_tied,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = transformers.LlamaForCausalLM(config)
    change(model.lm_head.weight.data)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def from_model(experiment, folder, records, settings=""):
    start = f"init_from={folder / 'base'} data.chat_template=null data.add_bos=false steps=2"
    arguments = f"+experiment={experiment} {start} dump_dir={folder / 'run'} eval=none"
    sizes = "data.seq_len=128 data.batch_size=1 data.global_batch_size=1 data.packing=false"
    return bl.load_config(f"{arguments} {sizes} {source(folder, records)} {settings}".split())


@pytest.mark.parametrize("pad", [None, EOS, END])
@pytest.mark.parametrize("after_a_turn", ["\n", ""])
def test_a_reward_model_gives_the_same_reward_in_transformers(pad, after_a_turn, tmp_path):
    template = TAGGED.replace(f"{END}\n", END + after_a_turn)
    save_model(tmp_path / "base", their_tokenizer(template, pad))
    pairs = [{"prompt": ASK, "chosen": "high", "rejected": "low"}]
    fit(from_model("orm", tmp_path, pairs, "optim.lr=0.01 optim.warmup=0"))
    export(locate(str(tmp_path / "run")), tmp_path / "out", "fp32", 1e9, check=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    theirs = []
    for reply in REPLIES:
        inputs = tokenizer.apply_chat_template(
            [*ASK, said("assistant", reply)], return_tensors="pt"
        )
        theirs.append(model(**inputs).logits.item())
    assert abs(theirs[0] - theirs[1]) > 1e-3
    for folder in ("run", "out"):
        ours = bl.load(tmp_path / folder).rewards([ASK] * 2, REPLIES)
        assert ours == pytest.approx(theirs, abs=1e-5)


def test_rows_that_were_never_trained_are_told_from_the_others():
    weight = torch.randn(5000, 32, generator=torch.Generator().manual_seed(0)) + 1
    weight[1], weight[2], weight[3] = 0, weight.mean(0), weight[4999] + 1e-3
    assert untrained_rows(weight, [0, 1, 2, 3, 4]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("is_untrained", "settings", "is_warned"),
    [
        (True, "lora.rank=4", True),
        (True, "lora.rank=4 lora.trained=[embedding,output]", False),
        (True, "", False),
        (False, "lora.rank=4", False),
    ],
)
def test_lora_warns_of_a_terminator_that_it_cannot_learn(
    is_untrained, settings, is_warned, tmp_path, capsys
):
    tokenizer = their_tokenizer(TAGGED, None)
    row = tokenizer.convert_tokens_to_ids(END)
    save_model(tmp_path / "base", tokenizer, False, lambda head: head[row].mul_(not is_untrained))
    records = [{"messages": [*ASK, said("assistant", "high")]}]
    bl.Trainer(from_model("sft", tmp_path, records, settings)).close()
    printed = " ".join("".join(capsys.readouterr()).split())
    assert ("Set 'lora.trained=[embedding,output]'" in printed) == is_warned


def test_a_reward_model_of_the_first_release_is_read_where_it_was_trained(tmp_path, caplog):
    save_model(tmp_path / "base", tokenizer := their_tokenizer(TAGGED, None))
    pairs = [{"prompt": ASK, "chosen": "high", "rejected": "low"}]
    fit(from_model("orm", tmp_path, pairs, "objective.reward_token=terminator"))
    stored = locate(str(tmp_path / "run"))
    del stored.manifest.config["objective"]["reward_token"]
    assert stored.reward_token == "terminator"

    export(stored, tmp_path / "out", "fp32", 1e9, check=False)
    assert "cut the 1 token(s)" in caplog.text
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    chat = tokenizer.apply_chat_template([*ASK, said("assistant", "low")], return_tensors="pt")
    theirs = model(chat["input_ids"][:, :-1]).logits.item()
    assert bl.load(tmp_path / "run").rewards([ASK], ["low"]) == pytest.approx([theirs], abs=1e-5)


def test_a_reward_run_goes_on_where_it_began_to_read():
    unset = OrmConfig()
    assert unset.settled(None).reward_token == "last"
    assert unset.settled({"name": "orm", "reward_token": "last"}).reward_token == "last"
    assert unset.settled({"name": "orm"}).reward_token == "terminator"  # of the first release


def test_examples_that_change_under_a_run_are_an_error(tmp_path):
    settings = source(tmp_path, [{"prompt": "a", "completion": "b"}] * 9)
    with bl.Trainer(tiny("sft", tmp_path / "run", settings)) as trainer:
        trainer.step()
        source(tmp_path, [{"prompt": "a", "completion": "other"}] * 9)
        with pytest.raises(bl.UserError, match="changed while"):
            trainer.step()
