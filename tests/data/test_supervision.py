"""What is supervised under a chat template, against transformers' text."""

import json
import pickle
from itertools import compress
from pathlib import Path

import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

from bytelatent.core.errors import UserError
from bytelatent.data.chat import ChatRenderer, Refusal, sandbox, with_template
from bytelatent.data.tokenizers import ByteTokenizer, load_tokenizer
from scripts.bench import chat_templates
from tests.data.chats import (
    END,
    MOVING_TOOLS,
    TAGGED,
    THOUGHT,
    TOOLS,
    call,
    encoder,
    said,
    supervised,
    text_of,
    their_tokenizer,
)

ASK, REPLY = said("user", "Tide?"), said("assistant", "High.")
CALLING = said("assistant", "", tool_calls=[call(port="Brest")])

# Words that could pass for a template's own, and others that tokenizers or JSON treat specially.
AWKWARD = [END, "<|begin|>assistant:", "[/user]", "[user]", "<call>", "</call>", "</think>"]
AWKWARD += ["the", " tide", " ", "\n", ":", '"', "\\", "é", "😀", "\U0002a000", "{{ x }}", "0"]
words = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), max_size=4).map("".join)
filled = words.filter(str.strip)


@st.composite
def replies(draw):
    calls = [call(port=port) for port in draw(st.lists(words, max_size=2))]
    reply = said("assistant", draw(words if calls else filled), weight=draw(st.integers(0, 1)))
    if draw(st.booleans()):
        reply["reasoning_content"] = draw(filled)
    return reply | {"tool_calls": calls} if calls else reply


@st.composite
def conversations(draw):
    messages = [said("system", draw(filled))] if draw(st.booleans()) else []
    for reply in draw(st.lists(replies(), min_size=1, max_size=4)):
        answers_a_call = messages and "tool_calls" in messages[-1]
        messages += [said("tool" if answers_a_call else "user", draw(words)), reply]
    messages[-1]["weight"] = 1
    return messages


def spoken(reply):
    thought = reply.get("reasoning_content")
    calls = (
        f"<call>tide {json.dumps(each['function']['arguments'], ensure_ascii=False)}</call>"
        for each in reply.get("tool_calls", [])
    )
    return f"<think>{thought}</think>" * bool(thought) + reply["content"] + "".join(calls) + END


def with_bytes(template, folder):
    """No token spans the edge of a turn, so the supervised text is exact."""
    (folder / "t.jinja").write_text(template)
    return with_template(ByteTokenizer({}), str(folder / "t.jinja"))


@pytest.mark.parametrize("template", [TAGGED, MOVING_TOOLS], ids=["tagged", "moving tools"])
def test_the_supervised_tokens_are_the_assistants_text_and_terminators_alone(template):
    # A special token before each text keeps tokens from spanning its start.
    template = template.replace("}}:", "}}<|eos|>").replace("assistant:", "assistant<|eos|>")
    template = template.replace("[/{{ m.role }}]", "[/{{ m.role }}]<|begin|>")
    theirs = their_tokenizer(template)

    @settings(deadline=None, derandomize=True, max_examples=150, database=None)
    @given(conversations(), st.sampled_from([None, TOOLS]))
    def check(messages, tools):
        example, remarks = encoder(template)({"messages": messages, "tools": tools})
        assert supervised(example) == [spoken(each) for each in messages if each.get("weight")]
        expected = theirs.apply_chat_template(messages, tools=tools, tokenize=False)
        assert text_of(example) == expected.removesuffix("\n")
        assert not any(remark.startswith("lose") for remark in remarks)

    check()


def test_each_of_trls_templates_is_right_or_refused_by_name():
    paths = sorted(Path(trl.__file__).parent.rglob("*.jinja"))
    paths = [path for path in paths if not path.stem.endswith("_training")]
    verdicts = {}
    for path in paths:
        ours, theirs = chat_templates.tokenizers_for(path)
        for name, record in chat_templates.CONVERSATIONS.items():
            verdicts[path.stem, name], _ = chat_templates.judge(path, ours, theirs, record)
    assert {case: each for case, each in verdicts.items() if each.startswith("WRONG")} == {}
    for family in ("qwen2_5", "qwen3", "llama3_1", "gptoss"):
        assert all(verdicts[family, name] == "right" for name in chat_templates.CONVERSATIONS)
    # It never prints the list of tools.
    assert verdicts["deepseekv3", "two rounds"] == "right, with a warning"


def test_a_question_is_not_supervised_where_the_tools_move():
    messages = [ASK, CALLING, said("tool", "4 m"), REPLY, said("user", "Thanks"), REPLY]
    example, _ = encoder(MOVING_TOOLS)({"messages": messages, "tools": TOOLS})
    assert supervised(example) == [spoken(CALLING), spoken(REPLY), spoken(REPLY)]


def test_a_template_that_joins_arguments_gets_them_as_json():
    template = TAGGED.replace("c.function.arguments | tojson", "'with ' + c.function.arguments")
    for arguments in ('{"port": "Brest"}', {"port": "Brest"}):
        calls = [{"function": {"name": "tide", "arguments": arguments}}]
        example, _ = encoder(template)({"messages": [ASK, CALLING | {"tool_calls": calls}]})
        assert supervised(example) == [f'<call>tide with {{"port": "Brest"}}</call>{END}']


@pytest.mark.parametrize("given_as", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize("read_as", ["reasoning_content", "thinking"])
def test_reasoning_is_found_under_any_of_its_names(given_as, read_as):
    template = TAGGED.replace("reasoning_content", read_as)
    messages = [ASK, REPLY | {given_as: "The moon is full."}]
    example, remarks = encoder(template)({"messages": messages})
    assert (supervised(example), remarks) == ([f"<think>The moon is full.</think>High.{END}"], [])
    expected = their_tokenizer(template).apply_chat_template(messages, tokenize=False)
    assert text_of(example) + "\n" == expected


@pytest.mark.parametrize(
    ("old", "new", "loss"),
    [
        (THOUGHT, "", "some of a reply"),
        (" {{ c.function.arguments | tojson }}", "", "some of a reply"),
        ("in messages", "in messages if m.role != 'system'", "some of the system text"),
        ("in messages", "in messages if m.role != 'tool'", "some of a tool's result"),
        ("m.content", "m.content[:4] if m.role == 'user' else m.content", "some of a user's turn"),
        ("{{ tools | tojson }}", "", "their tools"),
    ],
)
@pytest.mark.parametrize("kind", ["demonstrations", "prompts"])
def test_what_a_template_leaves_out_is_counted(old, new, loss, kind):
    thinking = CALLING | {"reasoning_content": "I should look."}
    messages = [said("system", "Be exact."), ASK, thinking, said("tool", "4 m"), REPLY]
    _, remarks = encoder(TAGGED.replace(old, new), kind)({"messages": messages, "tools": TOOLS})
    assert remarks == [f"lose {loss} to the chat template"]


def test_a_template_that_cuts_through_placeholders_is_counted_or_refused():
    template = TAGGED.replace("m.content", "m.content[:2] if m.role == 'user' else m.content")
    _, remarks = encoder(template, "prompts")({"messages": [ASK]})
    assert remarks == ["lose some of a user's turn to the chat template"]
    with pytest.raises(Refusal, match="cannot be told from the rest"):
        encoder(template)({"messages": [ASK, REPLY]})


def test_a_call_whose_name_is_printed_twice_is_supervised_to_its_end(tmp_path):
    template = TAGGED.replace("<call>", "to={{ c.function.name }}<call>")
    messages = [ASK, CALLING, said("tool", "4 m"), CALLING]
    renderer = ChatRenderer(tokenizer := with_bytes(template, tmp_path), messages)
    tokens, is_supervised = renderer.tokens_supervised_in([1, 3], add_eos=False)
    taught = tokenizer.decode(list(compress(tokens, is_supervised)))
    assert taught == 2 * f"to=tide{spoken(CALLING)}"


@pytest.mark.parametrize("in_files", [True, False])
def test_the_template_for_tools_is_chosen_as_in_transformers(in_files, tmp_path):
    theirs = their_tokenizer({"default": TAGGED, "tool_use": "With tools: " + TAGGED})
    theirs.save_pretrained(tmp_path / "theirs", save_jinja_files=in_files)
    load_tokenizer("hf", tmp_path / "theirs").save(tmp_path / "copy")
    ours = pickle.loads(pickle.dumps(load_tokenizer("hf", tmp_path / "copy")))
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(
            [ASK], tools=tools, tokenize=False, add_generation_prompt=True
        )
        assert ChatRenderer(ours, [ASK], tools).prompt_text() == expected
        assert expected.startswith("With tools") == bool(tools)


def test_the_work_on_a_long_chat_grows_as_its_turns(tmp_path, monkeypatch):
    tokenizer, sizes = with_bytes(TAGGED, tmp_path), []
    encode = tokenizer.encode_with_specials
    monkeypatch.setattr(
        tokenizer, "encode_with_specials", lambda text: sizes.append(len(text)) or encode(text)
    )
    characters = []
    for turns in (40, 400):
        sizes.clear()
        renderer = ChatRenderer(tokenizer, [ASK, REPLY] * (turns // 2))
        renderer.tokens_supervised_in(range(1, turns, 2))
        characters.append(sum(sizes))
    assert characters[1] <= 12 * characters[0]


DOUBLING = "{% set n = namespace(s='x') %}{% for _ in range(99) %}{% set n.s = GROWN %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ended"),
        ("{% macro f(n) %}{{ n and f(n-1) ~ f(n-1) and '' }}{% endmacro %}{{ f(40) }}", "ended"),
        ("{% for a in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "characters"),
        ("{{ 'x' * 10**10 }}", "characters"),
        ("{{ 'x'.center(10**10) }}", "characters"),
        ("{{ '%9999999999d' % 1 }}", "characters"),
        ("{{ 9 ** 999999999 }}", "characters"),
        (DOUBLING.replace("GROWN", "n.s ~ n.s"), "characters"),
        (DOUBLING.replace("GROWN", "[n.s, n.s]") + "{{ n.s }}", "characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls itself"),
        ("{{ " + "(" * 999 + "1" + ")" * 999 + " }}", "not valid Jinja"),
        ("{% if %}", "line 1"),
    ],
)
def test_a_template_past_a_limit_ends_the_run_and_is_named(template, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.1)
    with pytest.raises(UserError, match=rf"t\.jinja .*{cause}") as caught:
        ChatRenderer(with_bytes(template, tmp_path), [ASK, REPLY]).tokens_supervised_in([1])
    assert not isinstance(caught.value, Refusal)  # which data.max_bad_records would pass over


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content }}", "leaves out the assistant's turns"),
    ],
)
def test_a_template_that_refuses_a_conversation_is_named(template, cause, tmp_path):
    with pytest.raises(Refusal, match=rf"t\.jinja .*{cause}"):
        ChatRenderer(with_bytes(template, tmp_path), [ASK, REPLY]).tokens_supervised_in([1])
