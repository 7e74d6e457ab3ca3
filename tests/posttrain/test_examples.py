"""From users' records to supervised tokens."""

import csv
import gzip
import json
from collections import Counter
from itertools import groupby

import datasets
import pandas
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import bytelatent as bl
from bytelatent.data.chat import ChatRenderer, ending_with_its_turns, with_template
from bytelatent.data.config import DataConfig
from bytelatent.data.examples.encoding import Encoder
from bytelatent.data.examples.loader import to_batch
from bytelatent.data.examples.packing import Packing
from bytelatent.data.examples.shapes import demonstration
from bytelatent.data.tokenizers import ByteTokenizer, load_tokenizer
from bytelatent.run.posttrain.resolving import recipe_of
from bytelatent.run.preflight import preflight
from tests.helpers import column, fit, logits_of, random_decoder, run_app
from tests.posttrain.runs import source, tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = with_template(ByteTokenizer({}), "plain")
TURNS = [("user", "Hi"), ("assistant", "Yes?"), ("user", "2+2"), ("assistant", "4")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
SHAREGPT = [{"from": {"user": "human"}.get(role, "gpt"), "value": text} for role, text in TURNS]
CHAT = "<User: Hi\nAssistant:[ Yes?>]\nUser: 2+2\nAssistant:[ 4>]"
SINGLE = "<User: Hi\nAssistant:[ Yes?>]"


def marked(tokens, is_supervised, tokenizer=PLAIN):
    """With < and > for bytes' BOS and EOS, and brackets around what is supervised."""
    names = {1: "<", 2: ">"} if tokenizer is PLAIN else tokenizer.specials
    runs = groupby(zip(tokens, is_supervised, strict=True), key=lambda pair: pair[1])
    texts = (
        (mark, "".join(names.get(t) or tokenizer.decode([t]) for t, _ in run)) for mark, run in runs
    )
    return "".join(f"[{text}]" if mark else text for mark, text in texts)


def encoded(record, kind="demonstrations", longest=99, **options):
    return Encoder(kind, PLAIN, DataConfig(sources={"": 1}, **options), longest)(record)[0]


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"messages": MESSAGES}, {}, CHAT),
        ({"conversations": SHAREGPT}, {}, CHAT),
        ({"Messages": json.dumps([*MESSAGES, {"role": "user", "content": "Bye"}])}, {}, CHAT),
        ({"instruction": "2+2", "input": "", "output": 4, "history": [["Hi", "Yes?"]]}, {}, CHAT),
        ({"messages": MESSAGES}, {"loss_on": "last"}, CHAT.replace("[ Yes?>]", " Yes?>")),
        (
            {"prompt": MESSAGES[:3], "completion": MESSAGES[3:]},
            {},
            CHAT.replace("[ Yes?>]", " Yes?>"),
        ),
        ({"question": "Hi", "answer": "Yes?"}, {}, SINGLE),
        ({"question": "Hi", "answers": {"text": ["Yes?", "No"]}}, {}, SINGLE),
        ({"prompt": "Hi", "completion": "Yes?"}, {"prompts_as_chat": True}, SINGLE),
        ({"prompt": "Hi", "completion": "Yes?"}, {}, "<Hi[Yes?>]"),
        ({"prompt": "", "completion": '[{"a": 1}]'}, {}, '<[[{"a": 1}]>]'),
        ({"question": "H", "context": "i", "response": "Yes?"}, {}, SINGLE.replace("Hi", "H\ni")),
        ({"messages": [*MESSAGES[:3], MESSAGES[3] | {"weight": 0}]}, {}, SINGLE),
        ({"ctx": "He", "endings": ["ran", "sat"], "label": "1"}, {"add_bos": False}, "He[sat]"),
        (
            {"instruction": "a", "input": "b", "output": "c", "system": "s"},
            {},
            "<System: s\nUser: a\nb\nAssistant:[ c>]",
        ),
        ({"chosen": MESSAGES[:2], "rejected": [MESSAGES[0], MESSAGES[3]]}, {}, SINGLE),
    ],
)
def test_each_shape_supervises_the_reply_and_its_terminator(record, options, expected):
    cells = encoded(record, **options).cells
    tokens = [*cells["token"].tolist(), int(cells["target"][-1])]
    assert marked(tokens, [False, *(cells["target"] >= 0)]) == expected


def test_a_real_template_gives_transformers_tokens():
    tokenizer = load_tokenizer("hf", SMOL)
    tokens, is_supervised = ChatRenderer(tokenizer, MESSAGES).tokens_supervised_in([1, 3])
    theirs = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(MESSAGES)
    assert tokens == theirs["input_ids"][:-1]  # which ends in a newline that nothing predicts
    assert marked(tokens, is_supervised, tokenizer).endswith(
        "assistant\n[Yes?<|im_end|>]\n<|im_start|>user\n2+2<|im_end|>\n"
        "<|im_start|>assistant\n[4<|im_end|>]"
    )


def test_a_base_model_stops_at_the_token_that_ends_its_templates_turns(tmp_path):
    (tmp_path / "t.jinja").write_text(load_tokenizer("hf", SMOL).chat_template)
    base = with_template(load_tokenizer("hf", "HuggingFaceTB/SmolLM2-135M"), f"{tmp_path}/t.jinja")
    ends = ending_with_its_turns(base).end_ids
    assert [base.specials[end] for end in ends] == ["<|endoftext|>", "<|im_end|>"]


def test_a_tool_call_is_supervised_and_its_result_is_not(tmp_path):
    call = {"function": {"name": "add", "arguments": '{"x": 1}'}}
    turns = [
        MESSAGES[0],
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
    ]
    record = {"messages": [*turns, MESSAGES[3]]}
    with pytest.raises(bl.UserError, match="no form for tool calls"):
        encoded(record)
    calls = "{% for c in m.tool_calls %}{{ c.function.arguments.x }}!{% endfor %}"
    (tmp_path / "t.jinja").write_text(
        THINKING.replace("{{ eos_token }}", calls + "{{ eos_token }}")
    )
    tokenizer = with_template(ByteTokenizer({}), f"{tmp_path}/t.jinja")
    result = ChatRenderer(tokenizer, demonstration(record, False).messages).tokens_supervised_in(
        [1, 3]
    )
    assert marked(*result) == "user:Hi>assistant:[1!>]tool:2>assistant:[()4>]"


THINKING = """{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' and loop.last %}\
(){% endif %}{{ m.content | trim }}{{ eos_token }}{% endfor %}\
{% if add_generation_prompt %}assistant:{{ '()' if enable_thinking is false }}{% endif %}"""


@pytest.mark.parametrize(("thinking", "last"), [(None, "[()4>]"), (False, "()[4>]")])
def test_a_template_that_renders_the_last_turn_differently(thinking, last, tmp_path):
    (tmp_path / "t.jinja").write_text(THINKING)
    tokenizer = with_template(ByteTokenizer({}), f"{tmp_path}/t.jinja")
    result = ChatRenderer(tokenizer, MESSAGES, thinking=thinking).tokens_supervised_in([1, 3])
    assert marked(*result) == f"user:Hi>assistant:[Yes?>]user:2+2>assistant:{last}"


def test_packed_and_paired_rows_give_each_token_its_own_examples_logits():
    records = [{"question": "q" * n, "chosen": "a" * n, "rejected": "bb"} for n in (1, 40, 70)]
    pairs = [encoded(record, "pairs", 999) for record in records]
    batch = to_batch({0: pairs}, 320)
    model = random_decoder(max_seqlen=320, sliding_window=50)
    masks = {"segment_ids": batch.segment_ids, "branch_ids": batch.branch_ids}
    together = batch.select(logits_of(model, batch.tokens, batch.positions, **masks))
    alone = []
    for record in records:
        for side in ("chosen", "rejected"):
            one = to_batch({0: [encoded({**record, "chosen": record[side]}, longest=999)]}, 200)
            alone.append(one.select(logits_of(model, one.tokens)))
    torch.testing.assert_close(together, torch.cat(alone), rtol=0, atol=1e-4)
    assert len(pairs[2]) == len("<User: \nAssistant") + 70 + len(": ") + 70 + len(": bb")


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=60))
def test_packing_places_every_example_once_in_few_rows(lengths):
    packing = Packing(counts := Counter(lengths), 50)
    rows = [packing[row] for row in range(packing.rows)]
    everyone = [(length, number) for length in sorted(counts) for number in range(counts[length])]
    assert sorted(example for row in rows for example in row) == everyone
    fills = sorted(sum(length for length, _ in row) for row in rows)
    assert fills[-1] <= 50 and (len(rows) == 1 or fills[0] + fills[1] > 50)


RECORDS = [{"question": f"Née {n}, or\n{n}?", "answer": "x" * n} for n in range(1, 13)]


def plan_of(folder, settings):
    return preflight(tiny("sft", folder / "run", f"data.tokenizer.name=bytes {settings}"), 1)


def test_every_way_of_saving_gives_the_same_examples(tmp_path):
    lines = "".join(json.dumps(record) + "\r\n" for record in RECORDS)
    (tmp_path / "a.jsonl").write_text(lines)
    (tmp_path / "b.JSONL").write_bytes(lines.encode("utf-16"))
    (tmp_path / "c.json").write_text(json.dumps(RECORDS, indent=2), "utf-8-sig")
    (tmp_path / "d.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    pandas.DataFrame(RECORDS).to_parquet(tmp_path / "e.parquet")
    with (tmp_path / "f.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Question", "Answer"], *(r.values() for r in RECORDS)]
        )
    plans = [plan_of(tmp_path, f"data.sources={{{file}:1}}").plan for file in tmp_path.iterdir()]
    assert (len(plans), len({plan.fingerprint for plan in plans})) == (6, 1)


def test_a_hub_set_is_read_through_the_cache_of_datasets(tmp_path, monkeypatch):
    (tmp_path / "set").mkdir()
    for split, records in (("train", RECORDS), ("test", RECORDS[:3])):
        pandas.DataFrame(records).to_parquet(tmp_path / f"set/{split}.parquet")
    real, asked = datasets.load_dataset, []

    def local_stand_in(*names):
        asked.append(names)
        return real(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", local_stand_in)
    run = plan_of(tmp_path, "data.root_dir=hf://datasets data.sources={openai/gsm8k/main:1}")
    assert asked == [("openai/gsm8k", "main")]
    assert (
        run.plan.examples,
        recipe_of(run.config, run.corpus.tokenizer)
        .plan(run.corpus.sources, held_out=True)
        .examples,
    ) == (
        12,
        3,
    )


def test_an_epoch_has_each_example_once_and_sources_their_shares_of_tokens(tmp_path):
    source(tmp_path, RECORDS, "a.jsonl"), source(tmp_path, RECORDS[:3], "b.jsonl")
    mix = f"data.root_dir={tmp_path} data.sources={{a.jsonl:1,b.jsonl:2}}"
    run = plan_of(tmp_path, f"{mix} epochs=2.5 data.packing=false")
    plan = run.plan
    assert run.config.steps == -(-2.5 * len(plan) // 8)
    epochs = [[plan.keys_of(e * len(plan) + row)[0] for row in range(len(plan))] for e in (0, 1)]
    assert epochs[0] != epochs[1] and Counter(epochs[0]) == Counter(epochs[1])
    assert sorted(n for name, n in epochs[0] if name == "a.jsonl") == list(range(12))
    tokens = Counter()
    for name, number in epochs[0]:
        tokens[name] += len(plan.sources[name].store[number])
    assert tokens["b.jsonl"] / tokens["a.jsonl"] == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("experiment", "record", "message"),
    [
        ("sft", {"messages": [{"role": "robot", "content": "a"}]}, "unknown role 'robot'"),
        ("sft", {"text": "a"}, "no shape.*objective=next_token"),
        ("sft", {"messages": "a"}, "not a list"),
        ("sft", {"ctx": "a", "endings": ["b"], "label": ""}, "not the number"),
        ("dpo", {"prompt": "a", "completion": "b"}, "chosen and rejected"),
        ("prm", {"prompt": "a", "completions": ["b"], "labels": []}, "one label"),
        ("grpo", {"answer": 4}, "prompt, question"),
    ],
)
def test_a_bad_record_is_named_or_counted(experiment, record, message, tmp_path, capsys):
    good = {"question": "a", "answer": "1", "completions": ["b"], "labels": [1]}
    data = source(tmp_path, [good | {"chosen": "b", "rejected": "c"}, record])
    with pytest.raises(bl.UserError, match=rf"records\.jsonl, line 2: .*{message}"):
        bl.Trainer(tiny(experiment, tmp_path / "run", data))
    bl.Trainer(tiny(experiment, tmp_path / "run", f"{data} data.max_bad_records=1"))
    assert "1 bad record(s)" in capsys.readouterr().out


def test_what_is_dropped_or_cut_is_counted(tmp_path, capsys):
    sides = [
        ("a", " ", "c"),
        ("a", "b", "c"),
        ("a", "b", "b"),
        ("a" * 200, "b", "c"),
        ("a", "b" * 200, "c"),
    ]
    records = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in sides]
    data = f"{source(tmp_path, records)} data.tokenizer.name=bytes"
    for experiment in ("dpo", "sft"):
        bl.Trainer(tiny(experiment, tmp_path / experiment, data))
    output = capsys.readouterr().out
    for remark in (
        "1 example(s) have two identical sides",
        "2 example(s) are longer than 128",
        "1 example(s) have no label within 128",
        "1 example(s) are cut to 128",
        "line 4)",
        "1 example(s) have an empty reply",
    ):
        assert remark in output
    with pytest.raises(bl.UserError, match=r"gives no example: 1 example.s. have no label"):
        bl.Trainer(
            tiny(
                "sft",
                tmp_path / "none",
                f"{source(tmp_path, records[3:4])} data.tokenizer.name=bytes",
            )
        )
    with pytest.raises(bl.UserError, match=r"no chat template.*data\.chat_template"):
        bl.Trainer(tiny("sft", tmp_path / "none", "data.chat_template=null"))


def test_changed_examples_are_refused_on_resume_unless_accepted(tmp_path):
    def run(records, *more):
        fit(tiny("sft", tmp_path / "run", f"{source(tmp_path, records)} stop.every_steps=2", *more))

    run(RECORDS)
    with pytest.raises(bl.UserError, match="examples have changed"):
        run(RECORDS[1:])
    run(RECORDS[1:], "resume.accept_changes=true")
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4]


def test_the_preview_marks_what_is_supervised():
    output = run_app("train", "+experiment=dpo", "+scale=tiny", "--preview").stdout
    assert "-- rejected --\n:⟦ No idea.<|end_of_text|>⟧" in output
