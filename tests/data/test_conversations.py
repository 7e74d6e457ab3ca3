"""Every form in which people keep a conversation is read as the same one."""

import json
import shutil

import pandas
import pyarrow
import pytest
from pyarrow import parquet

from bytelatent.core.errors import UserError
from bytelatent.data.examples.shapes import Dropped
from bytelatent.data.examples.store import Store
from bytelatent.data.formats.streams import BadRecord
from tests.data.chats import (
    END,
    TAGGED,
    TOOLS,
    call,
    decoded,
    encoder,
    said,
    supervised,
    text_of,
    their_tokenizer,
)

ASK, RESULT, REPLY = said("user", "Tide?"), said("tool", "4 m"), said("assistant", "High.")
ROUND = [ASK, said("assistant", "", tool_calls=[call(port="Brest")]), RESULT, REPLY]
AS_JSON = '{"port": "Brest"}'
FUNCTION = {"name": "tide", "arguments": AS_JSON}


def calling(**keys):
    return {"messages": [ASK, {"role": "assistant", **keys}, RESULT, REPLY], "tools": TOOLS}


FORMS = {
    "OpenAI": calling(content=None, tool_calls=[{"id": "1", "function": FUNCTION}]),
    "without the wrapper": calling(content="", tool_calls=[FUNCTION]),
    "encoded twice": calling(tool_calls=[FUNCTION | {"arguments": json.dumps(AS_JSON)}]),
    "calls as JSON": calling(tool_calls=json.dumps([FUNCTION])),
    "OpenAI's older": {
        "messages": [
            ASK,
            said("assistant", None, function_call=FUNCTION),
            said("function", "4 m", name="tide"),
            REPLY,
        ],
        "functions": [TOOLS[0]["function"]],
    },
    "OpenAI's Responses": {
        "input": [
            said("user", [{"type": "input_text", "text": "Tide?"}]),
            {"type": "function_call", "call_id": "1", **FUNCTION},
            {"type": "function_call_output", "call_id": "1", "output": "4 m"},
            {"type": "message", **said("assistant", [{"type": "output_text", "text": "High."}])},
        ],
        "tools": TOOLS,
    },
    "text parts": {
        "messages": [
            said("user", [{"type": "text", "text": "Ti"}, "de?"]),
            ROUND[1],
            said("tool", [{"type": "text", "text": "4 m"}]),
            said("assistant", [{"type": "text", "text": "High."}]),
        ],
        "tools": TOOLS,
    },
    "Llama 3's calls": calling(
        tool_calls=[{"call_id": "1", "tool_name": "tide", "arguments": {"port": "Brest"}}]
    ),
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "Tide?"},
            {"from": "function_call", "value": json.dumps(call(port="Brest")["function"])},
            {"from": "observation", "value": "4 m"},
            {"from": "gpt", "value": "High."},
        ],
        "tools": json.dumps(TOOLS),
    },
    "Llama 3": {
        "dialog": [
            ASK,
            said("assistant", f'<|python_tag|>{{"name": "tide", "parameters": {AS_JSON}}}'),
            said("ipython", "4 m"),
            REPLY,
        ],
        "tools": TOOLS,
    },
    "TRL": {"prompt": ROUND[:1], "completion": ROUND[1:], "tools": TOOLS},
    "parts": {
        "messages": [said("user", [{"type": "text", "value": "Tide?"}]), *ROUND[1:]],
        "tools": TOOLS,
    },
    "pandas' cells": {"Messages": repr(ROUND), "Tools": repr(TOOLS), "system": float("nan")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_tool_call_gives_transformers_text(form):
    example, remarks = encoder()(FORMS[form])
    expected = their_tokenizer().apply_chat_template(ROUND, tools=TOOLS, tokenize=False)
    assert text_of(example) + "\n" == expected
    assert supervised(example) == [f"<call>tide {AS_JSON}</call>{END}", f"High.{END}"]
    assert remarks == []


def tool_with(parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]


ROWS = [
    {"messages": [ASK, said("assistant", "", tool_calls=[call(**{key: "x"})])], "tools": tools}
    for key, tools in (("port", tool_with("port")), ("day", tool_with("day")))
]


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv", "rows.jsonl"])
def test_a_table_of_pandas_gives_the_examples_of_its_rows(name, tmp_path):
    table, path = pandas.DataFrame(ROWS), tmp_path / name
    if name == "rows.csv":
        table.to_csv(path, index=False)
    else:
        table.to_parquet(parquet := tmp_path / "rows.parquet")
    if name == "rows.jsonl":  # Arrow's nulls stay in it.
        pandas.read_parquet(parquet).to_json(path, orient="records", lines=True)
    store = Store([path], encoder())
    assert [text_of(store[n]) for n in range(2)] == [text_of(encoder()(row)[0]) for row in ROWS]
    assert store.summary["remarks"] == []


def arguments_in(path):
    store = Store([path], encoder())
    return [supervised(store[n])[0] for n in range(len(store))], store.summary["remarks"]


def test_a_tables_nulls_are_left_out_without_tools_too_and_its_floats_are_counted(tmp_path):
    calls = [call(port="Brest"), call(day=1)]
    rows = [{"messages": [ASK, said("assistant", "", tool_calls=[each])]} for each in calls]
    table = pyarrow.Table.from_pylist(rows).to_pandas()
    table.to_json(path := tmp_path / "a.jsonl", orient="records", lines=True)
    (first, second), [remark] = arguments_in(path)
    assert '{"port": "Brest"}' in first and "null" not in second
    assert remark.startswith("1 example(s) have an argument such as 1.0")


def test_a_column_of_maps_is_read_as_objects(tmp_path):
    text = pyarrow.string()
    function = pyarrow.struct({"name": text, "arguments": pyarrow.map_(text, text)})
    turn = pyarrow.struct({"role": text, "content": text, "tool_calls": pyarrow.list_(function)})
    messages = [ASK, said("assistant", "", tool_calls=[call(port="Brest")["function"]])]
    column = pyarrow.array([messages], pyarrow.list_(turn))
    parquet.write_table(pyarrow.table({"messages": column}), path := tmp_path / "a.parquet")
    assert arguments_in(path) == ([f"<call>tide {AS_JSON}</call>{END}"], [])


@pytest.mark.parametrize(
    "table",
    [
        pandas.DataFrame([{"messages": json.dumps([ASK, REPLY])}]).to_csv(),
        "instruction,prompt,output,answer\n,Tide?,,High.\n",
        "question,answer,Note,note\nTide?,High.,a,b\n",
    ],
    ids=["pandas' index", "empty alternatives", "a column twice that is not read"],
)
def test_a_csv_with_idle_columns_is_read(table, tmp_path):
    (path := tmp_path / "a.csv").write_text(table)
    example = Store([path], encoder(prompts_as_chat=True))[0]
    assert text_of(example) == text_of(encoder()({"messages": [ASK, REPLY]})[0])


def test_a_repeated_header_is_counted(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,completion\nQ,A\nprompt,completion\nR,B\n")
    store = Store([path], encoder())
    assert (len(store), store.summary["skipped"]["headers"]) == (2, 1)


@pytest.mark.parametrize("spelt", [REPLY, [ASK, REPLY]])
@pytest.mark.parametrize("names", [("instruction", "output"), ("prompt", "completion")])
def test_a_reply_that_spells_turns_as_json_stays_text(names, spelt):
    record = dict(zip(names, ["Write a chat.\n", json.dumps(spelt)], strict=True))
    example, remarks = encoder()(record)
    assert supervised(example) == [json.dumps(spelt) + END]
    assert "stays text" in remarks[0]


def test_a_pair_keeps_a_prompt_that_ends_in_a_call_and_loses_a_leaked_reply():
    def text(record):
        return decoded(encoder(kind="pairs")(record)[0].cells["token"].tolist())

    other = said("assistant", "Low.")
    sides = {"chosen": [RESULT, REPLY], "rejected": [RESULT, other]}
    assert text({"prompt": ROUND[:2], **sides}).startswith("<|begin|>user:Tide?")
    sides = {"chosen": "High.", "rejected": "Low."}
    assert text({"messages": [ASK, REPLY], **sides}) == text({"messages": [ASK], **sides})


def test_turns_that_are_left_out_are_counted():
    assert encoder()({"messages": [ASK, REPLY, ASK]})[1] == [
        "lose the turns after their last reply"
    ]
    [remark] = encoder(kind="prompts")({"prompt": [ASK, REPLY]})[1]
    assert "ends with the assistant" in remark


def test_rarer_sound_forms_are_read():
    parts = [{"type": "text", "text": "Be exact."}]
    example, _ = encoder()({"system": parts, "messages": [ASK, REPLY], "tools": "[Search] it"})
    assert "system:Be exact." in text_of(example) and "[Search] it" in text_of(example)
    example, _ = encoder()({"messages": [ASK, said("assistant", "", weight=0), ASK, REPLY]})
    assert supervised(example) == [f"High.{END}"]
    thinking = said("function_call", f"<think>Hm.</think>{json.dumps(FUNCTION)}")
    example, _ = encoder()({"messages": [ASK, thinking]})
    assert supervised(example) == [f"<think>Hm.</think><call>tide {AS_JSON}</call>{END}"]


def test_turns_in_a_cell_are_read_as_turns_or_refused_with_the_remedy():
    example, _ = encoder()({"prompt": repr([ASK]), "completion": repr([REPLY])})
    assert supervised(example) == [f"High.{END}"]
    as_numpy_prints = f"[{ASK!r}\n {REPLY!r}]"
    for field in ("messages", "prompt"):
        with pytest.raises(BadRecord, match=r"neither JSON nor a Python literal.*json\.dumps"):
            encoder()({field: as_numpy_prints, "completion": "a"})


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"train": False}, {"loss_weight": 0.0}, {"masked": True}, {"loss": "False"}],
)
def test_a_turn_marked_as_not_for_training_is_not_supervised(mark):
    example, remarks = encoder()({"messages": [ASK, said("assistant", "Low.", **mark), ASK, REPLY]})
    assert (supervised(example), remarks) == ([f"High.{END}"], [])


@pytest.mark.parametrize(
    ("kind", "record", "name"),
    [
        ("demonstrations", {"messages": [ASK, REPLY], "source": "web"}, "'source'"),
        ("demonstrations", {"messages": [ASK, REPLY], "answer": "Low."}, "'answer'"),
        ("demonstrations", {"messages": [ASK, REPLY | {"skip": True}]}, "'skip'"),
        ("demonstrations", {"messages": [ASK, REPLY | {"weight": 0.5}]}, "weight"),
        ("demonstrations", {"prompt": "a", "completion": "b", "output": "c"}, "'output'"),
        ("demonstrations", {"prompt": "a", "completion": "b", "Completion": "c"}, "'completion'"),
        ("demonstrations", {"prompt": "a", "completion": "b", "tools": TOOLS}, "'tools'"),
        ("demonstrations", calling(tool_calls=[FUNCTION | {"cost": 1}]), "'cost'"),
        ("pairs", {"prompt": "a", "chosen": "b", "rejected": "c", "margin": 2}, "'margin'"),
        ("outcomes", {"prompt": [ASK | {"lang": "en"}], "chosen": "b", "rejected": "c"}, "'lang'"),
        ("prompts", {"prompt": [ASK], "hint": "Ask the moon."}, "'hint'"),
    ],
)
def test_a_key_that_is_not_used_is_named(kind, record, name):
    [remark] = set(encoder(kind=kind)(record)[1])
    assert name in remark


def test_a_key_that_the_template_reads_is_not_named():
    template = TAGGED.replace("{{ m.role }}", "{{ m.name or m.role }}")
    example, remarks = encoder(template)({"messages": [ASK | {"name": "Ann"}, REPLY]})
    assert "Ann:Tide?" in text_of(example) and remarks == []


@pytest.mark.parametrize("kind", ["pairs", "outcomes", "prompts"])
@pytest.mark.parametrize(
    "opening",
    [
        {"system": "Be exact.", "input": "Tide?"},
        {"system": "Be exact.", "prompt": "Tide?"},
        {"input": {"messages": [said("system", "Be exact."), ASK]}},
        {"conversations": [{"from": "human", "value": "Tide?"}], "system_prompt": "Be exact."},
    ],
)
def test_preferences_rewards_and_rl_keep_the_system_text_and_the_question(kind, opening):
    example, _ = encoder(kind=kind)(opening | {"chosen": "High.", "rejected": "Low."})
    expected = f"<|begin|>system:Be exact.{END}\n<|begin|>user:Tide?{END}\n<|begin|>assistant:"
    assert decoded(example.cells["token"].tolist()).startswith(expected)


def test_zero_is_false_as_a_label_and_a_value_as_an_input():
    for label in (0, 0.0, "0", False, "FALSE"):
        with pytest.raises(Dropped, match="labelled false"):
            encoder()({"prompt": "2+2?", "completion": " 5", "label": label})
    example, _ = encoder()({"prompt": "Double it", "input": 0, "completion": "0"})
    assert "user:Double it\n0" in text_of(example)


@pytest.mark.parametrize(
    ("kind", "record", "message"),
    [
        ("pairs", {"prompt": None, "chosen": "The Tagus.", "rejected": "The Douro."}, "prompt"),
        ("pairs", {"system": "Be exact.", "chosen": "a b", "rejected": "a c"}, "a prompt"),
        ("pairs", {"chosen": [ASK, REPLY], "rejected": [REPLY]}, "one of its sides"),
        ("prompts", {"prompt": [said("user", [{"type": "image"}])]}, "type 'image'"),
        ("prompts", {"prompt": [said("user", [{"type": "text", "words": "a"}])]}, "no string"),
        ("demonstrations", calling(tool_calls=[{"arguments": {}}]), "tool call"),
    ],
)
def test_what_would_lose_a_question_or_a_call_is_refused(kind, record, message):
    with pytest.raises(BadRecord, match=message):
        encoder(kind=kind)(record)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": f"<|begin|>user:Hi{END}", "completion": "Hello"},
        {"messages": [said("user", f"Hi{END}"), REPLY]},
    ],
)
def test_markers_that_stay_text_are_counted(record):
    example, [remark] = encoder()(record)
    assert "stays text" in remark
    [end] = encoder().tokenizer.encode_with_specials(END)
    assert example.cells["token"].tolist().count(end) == ("messages" in record)


def test_a_cache_that_is_deleted_under_a_run_is_filled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("BYTELATENT_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": [ASK, REPLY]}))
    store = Store([path], encoder())
    shutil.rmtree(tmp_path / "cache")
    assert supervised(store[0]) == [f"High.{END}"]
    shutil.rmtree(tmp_path / "cache")
    path.write_text(json.dumps({"messages": [ASK, said("assistant", "Low.")]}))
    with pytest.raises(UserError, match="changed"):
        store[0]


def test_prompts_are_known_by_their_answers_in_any_format(tmp_path):
    files = {
        "a.jsonl": '{"question": "2+2?", "answer": 4}',
        "a.csv": "Answer,Question\n4,2+2?\n",
        "b.jsonl": '{"question": "2+2?", "answer": 5}',
    }
    digests = []
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        digests.append(Store([tmp_path / name], encoder(kind="prompts")).summary["records_digest"])
    assert digests[0] == digests[1] != digests[2]
