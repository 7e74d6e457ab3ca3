"""Recognises a record by its fields. What it cannot use, it refuses with a `BadRecord`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from bytelatent.data.chat import Message
from bytelatent.data.formats.streams import BadRecord

Fields = Mapping[str, Any]

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}
_CONVERSATIONS = ("messages", "conversations", "conversation")
_LISTS = (*_CONVERSATIONS, "endings", "completions", "steps", "labels", "history", "tools")
_QUESTIONS = ("instruction", "question", "problem", "prompt")
_REPLIES = ("completion", "output", "response", "solution", "answer")
READ = {
    *_LISTS,
    *_QUESTIONS,
    *_REPLIES,
    "system",
    "context",
    "answers",
    "input",
    "chosen",
    "rejected",
    "ctx",
    "label",
}
_SPELLINGS = {"system_prompt": "system"}


class Dropped(Exception):
    """A sound record that gives nothing to learn from. It is counted under this reason."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    first_reply: int = 0
    """The assistant's turns before this one are part of the prompt."""
    tools: Any = None

    def then(self, replies: list[Message]) -> "Chat":
        return Chat([*self.messages, *replies], len(self.messages), self.tools)


@dataclass(frozen=True)
class Text:
    prompt: str
    completion: str = ""
    is_bare: bool = False
    """The two are tokenized apart, and nothing ends them."""


Exchange = Chat | Text


def tidied(record: Fields) -> dict[str, Any]:
    """Evens out what tables do to records: capitals, empty cells, and lists as JSON in a cell."""
    fields = {}
    for name, value in record.items():
        name = _SPELLINGS.get(name.strip().lower(), name.strip().lower())
        if isinstance(value, str) and value.lstrip().startswith("["):
            with suppress(ValueError, RecursionError):
                parsed = json.loads(value)
                are_turns = parsed and all(
                    isinstance(t, dict) and t.keys() & {"role", "from"} for t in parsed
                )
                value = parsed if name in _LISTS or are_turns else value
        if value is not None and value == value:  # NaN is a table's empty cell
            fields[name] = value
    if isinstance(answers := fields.get("answers"), dict):  # as SQuAD has them
        texts = answers.get("text")
        fields.setdefault("answer", texts[0] if isinstance(texts, list) and texts else "")
    return fields


def demonstration(fields: Fields, as_chat: bool) -> Exchange:
    if "chosen" in fields:
        return pair(fields, as_chat)[0]
    if str(fields.get("label")).lower() == "false":
        raise Dropped("are labelled false")
    if {"ctx", "endings", "label"} <= fields.keys():
        endings, label = fields["endings"], str(fields["label"])
        if not (isinstance(endings, list) and label.isdecimal() and int(label) < len(endings)):
            raise BadRecord(f"its label {label!r} is not the number of one of its endings.")
        return Text(_text(fields, "ctx"), str(endings[int(label)]), is_bare=True)
    opening = _opening(fields, as_chat)
    name = next((each for each in _REPLIES if each in fields), None)
    if isinstance(opening, Chat) and opening.messages[-1]["role"] == "assistant":
        return opening
    if opening is not None and name is not None:
        return _answered(opening, fields, name, counts_history=True)
    if opening is not None and any(each in fields for each in _CONVERSATIONS):
        return opening
    raise _unknown(
        fields,
        "messages; conversations; instruction and output; prompt and completion; "
        "question and answer; or ctx, endings and label",
    )


def pair(fields: Fields, as_chat: bool) -> tuple[Exchange, Exchange]:
    if not {"chosen", "rejected"} <= fields.keys():
        raise _unknown(fields, "chosen and rejected, with a prompt or as whole conversations")
    sides = fields["chosen"], fields["rejected"]
    if all(isinstance(side, list) for side in sides):
        first, second = (_messages(fields, name) for name in ("chosen", "rejected"))
        if first[0]["role"] != "assistant":  # each side has the prompt in it
            same = [a == b for a, b in zip(first[:-1], second[:-1], strict=False)]
            shared = [*same, False].index(False)
            return _chat(first, fields, shared), _chat(second, fields, shared)
    opening = _opening(fields, as_chat or not isinstance(sides[0], str))
    if opening is not None:
        return _answered(opening, fields, "chosen"), _answered(opening, fields, "rejected")
    texts = [_text(fields, name) for name in ("chosen", "rejected")]
    cut = max(0, *(commonprefix(texts).rfind(space) for space in " \n"))
    return Text(texts[0][:cut], texts[0][cut:]), Text(texts[1][:cut], texts[1][cut:])


def prompt(fields: Fields, as_chat: bool) -> Exchange:
    """Without any last reply."""
    opening = _opening(fields, as_chat)
    if opening is None and fields.keys() & {"chosen", "ctx"}:
        opening = demonstration(fields, as_chat)
    if opening is None:
        raise _unknown(fields, "prompt, question, instruction, messages or conversations")
    if isinstance(opening, Text):
        return Text(opening.prompt)
    if opening.messages[-1]["role"] == "assistant":
        opening = replace(opening, messages=opening.messages[:-1])
    if not opening.messages:
        raise BadRecord("it has nothing before the assistant's turn.")
    return opening


def judged_steps(
    fields: Fields, placeholder: str, right: str
) -> tuple[str, list[tuple[str, bool]]]:
    """The problem, and each step with whether it is right."""
    if "input" in fields and isinstance(fields.get("label"), str):  # as Math-Shepherd has them
        *steps, _ = _text(fields, "input").split(placeholder)
        marks, at = [], 0
        for step in steps:
            if not fields["label"].startswith(step, at):
                raise BadRecord(f"its label is not its input with a mark for each {placeholder}.")
            marks.append(fields["label"].startswith(right, at := at + len(step)))
            at += 1
        return "", list(zip(steps, marks, strict=True))
    steps, labels = fields.get("completions", fields.get("steps")), fields.get("labels")
    name = next((name for name in ("prompt", "question", "problem") if name in fields), None)
    if name is None or not isinstance(steps, list) or not isinstance(labels, list):
        raise _unknown(fields, "prompt, completions and labels; or input and label")
    verdicts = {
        "true": True,
        "1": True,
        "+": True,
        "false": False,
        "0": False,
        "-1": False,
        "-": False,
    }
    words = [str(label).lower().removesuffix(".0") for label in labels]
    if len(steps) != len(labels) or not verdicts.keys() >= set(words):
        raise BadRecord(f"it needs one label, true or false, for each of its {len(steps)} steps.")
    return _text(fields, name), [
        (f"\n{s} ", verdicts[w]) for s, w in zip(steps, words, strict=True)
    ]


def _opening(fields: Fields, as_chat: bool) -> Exchange | None:
    """All that comes before the field with the reply."""
    for name in (*_CONVERSATIONS, "prompt"):
        if isinstance(fields.get(name), list) or (name in fields and name != "prompt"):
            messages = _messages(fields, name)
            break
    else:
        name = next((each for each in _QUESTIONS if each in fields), "")
        if not name:
            return None
        if name == "prompt" and not (
            as_chat or any(map(fields.get, ("system", "context", "input")))
        ):
            return Text(_text(fields, name))
        parts = [_text(fields, each) for each in (name, "context", "input") if each in fields]
        messages = [*_history(fields), {"role": "user", "content": "\n".join(filter(None, parts))}]
    return _chat(messages, fields)


def _chat(messages: list[Message], fields: Fields, first_reply: int = 0) -> Chat:
    if fields.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _text(fields, "system")}, *messages]
        first_reply += bool(first_reply)
    return Chat(messages, first_reply, fields.get("tools") or None)


def _history(fields: Fields) -> list[Message]:
    """Alpaca's earlier exchanges."""
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(
        isinstance(e, list) and len(e) == 2 for e in history
    ):
        raise BadRecord("its history is not a list of [question, answer] pairs.")
    turns = (zip(("user", "assistant"), each, strict=True) for each in history)
    return [{"role": role, "content": str(text)} for each in turns for role, text in each]


def _answered(
    opening: Exchange, fields: Fields, name: str, counts_history: bool = False
) -> Exchange:
    if isinstance(fields[name], list | dict):
        if isinstance(opening, Text):
            opening = Chat([{"role": "user", "content": opening.prompt}])
        return opening.then(_messages(fields, name))
    if isinstance(opening, Text):
        return Text(opening.prompt, _text(fields, name))
    whole = opening.then([{"role": "assistant", "content": _text(fields, name)}])
    return replace(whole, first_reply=0) if counts_history and "history" in fields else whole


def _messages(fields: Fields, name: str) -> list[Message]:
    """From OpenAI's form or ShareGPT's."""
    turns = [fields[name]] if isinstance(fields[name], dict) else fields[name]
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise BadRecord(f'its {name} is not a list such as [{{"role": "user", "content": "Hi"}}].')
    messages: list[Message] = []
    for turn in turns:
        turn = {key: value for key, value in turn.items() if value is not None}
        role, content = (
            turn.pop("role", turn.pop("from", None)),
            turn.pop("content", turn.pop("value", None)),
        )
        if not isinstance(role, str) or role.strip().lower() not in _ROLES:
            raise BadRecord(
                f"its {name} has the unknown role {role!r}. Use system, user, assistant or tool."
            )
        if isinstance(content, list) and all(
            isinstance(c, dict) and c.get("type") == "text" for c in content
        ):
            content = "".join(str(part.get("text", "")) for part in content)
        if not isinstance(content, str) and not (content is None and turn.get("tool_calls")):
            raise BadRecord(f"a turn of its {name} has no text in content.")
        if isinstance(calls := turn.get("tool_calls"), list):
            turn["tool_calls"] = list(map(_with_parsed_arguments, calls))
        messages.append({**turn, "role": _ROLES[role.strip().lower()], "content": content or ""})
    return messages


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI has them as JSON in a string, and templates expect an object."""
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        function = call["function"]
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
    return call


def _text(fields: Fields, name: str) -> str:
    if not isinstance(fields[name], str | int | float):
        raise BadRecord(f"its {name} is not text.")
    return str(fields[name])


def _unknown(fields: Fields, expected: str) -> BadRecord:
    hint = " Plain text is for objective=next_token." * ("text" in fields)
    return BadRecord(
        f"its fields {str(list(fields)[:10])[:200]} are no shape that this objective reads. "
        f"It takes: {expected}.{hint}"
    )
