"""Reads a conversation's turns from any of the forms in which people keep them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from bytelatent.data.chat.messages import REASONING_KEYS, JsonText, Message, parsed
from bytelatent.data.examples.fields import is_null, structure_in
from bytelatent.data.formats.streams import BadRecord

Role = Literal["system", "user", "assistant", "tool"]

# ShareGPT gives a call a turn of its own, with the call as JSON for its text.
_CALLING_ROLES = ("function_call", "tool_call")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
# With 0 or false in one of these, a turn is not trained on. `masked` says the opposite.
_WEIGHTS = ("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "summary_text")
_LLAMAS_KEYS = {"call_id": "id", "tool_name": "name"}
_PYTHON_TAG = "<|python_tag|>"
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any
    """An object, or JSON in a string. The chat template decides which of the two it is given."""
    as_given: Mapping[str, Any]
    """In OpenAI's wrapper. Some templates print it whole, so it keeps the record's order."""

    def for_template(self) -> dict[str, Any]:
        function = {**self.as_given["function"], "name": self.name, "arguments": self.arguments}
        return {**self.as_given, "function": function}


@dataclass(frozen=True)
class Turn:
    role: Role
    content: str
    reasoning: str | None = None
    calls: tuple[ToolCall, ...] = ()
    is_trained: bool = True
    others: Mapping[str, Any] = field(default_factory=dict)
    """Its other keys, which a chat template may read."""

    def for_template(self) -> Message:
        message = {"role": self.role, "content": self.content, **self.others}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [call.for_template() for call in self.calls]
        return message


def read_turns(value: Any, name: str, remarks: list[str]) -> list[Turn]:
    """`name` is the record's field, for messages."""
    if isinstance(value, dict) and value and all(str(key).isdecimal() for key in value):
        raise BadRecord(
            f"its {name} holds a whole column. Write each row as a record of its own, "
            "as pandas does with orient='records'."
        )
    items = [value] if isinstance(value, dict) else value
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        raise BadRecord(f'its {name} is not a list such as [{{"role": "user", "content": "Hi"}}].')
    turns: list[Turn] = []
    is_open = False  # Whether the last turn is reasoning that still lacks its reply.
    for item in items:
        keys = {_spelling(key): each for key, each in item.items() if not is_null(each)}
        kind = None if keys.keys() & {"role", "from"} else keys.get("type")
        turn = _turn(_as_message(keys), name, remarks)
        is_assistants = bool(turns) and turns[-1].role == turn.role == "assistant"
        if is_assistants and (is_open or kind == "function_call"):
            turn = _joined(turns.pop(), turn)
        turns.append(turn)
        is_open = kind == "reasoning"
    return turns


def truth_of(value: Any) -> bool | None:
    """Of a label or a mark as JSON or a table spells it. None if it is neither true nor false."""
    word = str(value).strip().lower().removesuffix(".0")
    return {"true": True, "1": True, "false": False, "0": False}.get(word)


def _spelling(key: str) -> str:
    """A template may read the other keys, so they keep their capitals."""
    plain = key.strip().lower()
    return plain if plain in ("role", "content", "from", "value") else key


def _as_message(keys: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's Responses API lists reasoning, calls and results as items beside the messages."""
    kind = keys.get("type")
    if kind not in ("message", "reasoning", "function_call", "function_call_output"):
        return keys
    for bookkeeping in ("type", "id", "status"):
        keys.pop(bookkeeping, None)
    if kind == "reasoning":
        parts = keys.pop("content", None) or keys.pop("summary", [])
        return {**keys, "role": "assistant", "content": parts}
    if kind == "function_call":
        call = {key: keys.pop(key) for key in ("name", "arguments") if key in keys}
        identity = {"id": keys.pop("call_id")} if "call_id" in keys else {}
        return {**keys, "role": "assistant", "tool_calls": [identity | call]}
    if kind == "function_call_output":
        renamed = {"output": "content", "call_id": "tool_call_id"}
        return {"role": "tool"} | {renamed.get(key, key): each for key, each in keys.items()}
    return keys


def _joined(first: Turn, second: Turn) -> Turn:
    return replace(
        first,
        content=first.content + second.content,
        reasoning="\n\n".join(filter(None, (first.reasoning, second.reasoning))) or None,
        calls=first.calls + second.calls,
        is_trained=first.is_trained and second.is_trained,
        others={**first.others, **second.others},
    )


def _turn(keys: dict[str, Any], name: str, remarks: list[str]) -> Turn:
    """Takes out of `keys` what it reads."""
    speaker = _take(keys, "role", "from")
    spelling = speaker.strip().lower().replace("-", "_") if isinstance(speaker, str) else ""
    if spelling not in _ROLES:
        raise BadRecord(
            f"its {name} has the unknown role {speaker!r}. Use system, user, assistant or tool."
        )
    role, content = _ROLES[spelling], _take(keys, "content", "value", "refusal")
    if role != "assistant":
        text, thoughts = _text_of(content, role, name, remarks)
        if thoughts:
            raise BadRecord(f"its {name} has reasoning in a turn that is not the assistant's.")
        # Such a turn is never trained on, so a mark that says so has been followed.
        _take_marks(keys, only_against=True)
        return Turn(role, text, others=_filled(keys))

    listed = _take(keys, "tool_calls", "function_call")
    if not listed and (spelling in _CALLING_ROLES or _is_tagged_call(content)):
        listed, content = content, None
        if isinstance(listed, str) and (thought := _THOUGHT.match(listed)):
            listed, content = listed[thought.end() :], thought[0]
    calls = _calls(listed, name, remarks) if listed else ()
    if content is None and calls:
        content = ""
    text, thoughts = _text_of(content, role, name, remarks)
    # The keys stay, for the templates that know reasoning only by the record's name for it.
    reasoning = next((keys[key] for key in REASONING_KEYS if keys.get(key)), None)
    if not isinstance(reasoning, str | None):
        raise BadRecord(f"a turn of its {name} has reasoning that is not text.")
    if thoughts:
        reasoning = "\n\n".join(filter(None, (reasoning, thoughts)))
    is_trained = _take_marks(keys)
    for key in keys.keys() & {"weight", "loss_weight"}:
        remarks.append(f"have a turn whose {key} is neither 0 nor 1, and counts as 1")
        del keys[key]
    return Turn(role, text, reasoning, calls, is_trained, _filled(keys))


def _take(keys: dict[str, Any], *spellings: str) -> Any:
    """The first that has a value. A second with another value stays, for a warning to name."""
    present = [key for key in dict.fromkeys(spellings) if key in keys]
    filled = [key for key in present if keys[key] not in ("", [], {})]
    value = keys[(filled or present)[0]] if present else None
    for key in present:
        if key not in filled or keys[key] == value:
            del keys[key]
    return value


def _filled(keys: dict[str, Any]) -> dict[str, Any]:
    """Tables give every turn every key, and some templates take an empty list for calls."""
    return {key: value for key, value in keys.items() if value not in ("", [], {})}


def _take_marks(keys: dict[str, Any], only_against: bool = False) -> bool:
    """Whether the turn is to be trained on. A mark that is not understood stays in `keys`."""
    is_trained = True
    for key in keys.keys() & {*_WEIGHTS, "masked"}:
        truth = truth_of(keys[key])
        if truth is None:
            continue
        wants_training = not truth if key == "masked" else truth
        is_trained = is_trained and wants_training
        if not (only_against and wants_training):
            del keys[key]
    return is_trained


def _text_of(content: Any, role: Role, name: str, remarks: list[str]) -> tuple[str, str]:
    """A turn's text, and any reasoning among its parts."""
    if isinstance(content, str):
        return content, ""
    parts = [content] if isinstance(content, dict) else content
    is_result = role == "tool" and content is not None
    if is_result and not (isinstance(parts, list) and parts and all(map(_is_text_part, parts))):
        return JsonText(json.dumps(content, ensure_ascii=False, default=str)), ""
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content), ""
    if not isinstance(parts, list):
        raise BadRecord(f"a turn of its {name} has no text in content.")
    texts, thoughts = list[str](), list[str]()
    for part in parts:
        keys = dict(part) if isinstance(part, dict) else {"text": part}
        keys = {key: value for key, value in keys.items() if not is_null(value)}
        kind = keys.pop("type", "text")
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise BadRecord(f"its {name} has a part of type {kind!r}, and only text is read.")
        words = _take(keys, "text", "value", "content", kind)
        if not isinstance(words, str):
            raise BadRecord(f'a {kind} part of its {name} has no string in "text".')
        (thoughts if kind in _REASONING_PARTS else texts).append(words)
        remarks += [f"have a part with a key {key!r}, which is not read" for key in _filled(keys)]
    return "".join(texts), "\n\n".join(thoughts)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS


def _is_tagged_call(content: Any) -> bool:
    """Llama 3 writes a call as JSON after a tag. Code after that tag stays text."""
    if not (isinstance(content, str) and content.startswith(_PYTHON_TAG)):
        return False
    call = parsed(content.removeprefix(_PYTHON_TAG))
    return isinstance(call, dict) and "name" in call


def _calls(listed: Any, name: str, remarks: list[str]) -> tuple[ToolCall, ...]:
    if isinstance(listed, str):
        listed = structure_in(listed.removeprefix(_PYTHON_TAG), f"tool call in {name}")
    calls = listed if isinstance(listed, list) else [listed]
    return tuple(_call(parsed(call), name, remarks) for call in calls)


def _call(given: Any, name: str, remarks: list[str]) -> ToolCall:
    call = {k: v for k, v in given.items() if not is_null(v)} if isinstance(given, dict) else {}
    if "function" not in call:
        call = {_LLAMAS_KEYS.get(key, key): value for key, value in call.items()}
        wrapper = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = wrapper | {"type": "function", "function": call}
    call.setdefault("type", "function")
    function = parsed(call["function"])
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRecord(
            f'a tool call of its {name} is not such as {{"name": "add", "arguments": {{"x": 1}}}}.'
        )
    function = {key: value for key, value in function.items() if not is_null(value)}
    if "arguments" not in function:
        # Llama 3 says parameters, and LangChain args.
        function["arguments"] = _take(function, "parameters", "args")
    arguments = function["arguments"] or {}
    if isinstance(arguments, str) and isinstance(parsed(arguments), str):
        arguments = parsed(arguments)  # It may have been encoded twice.
        if isinstance(parsed(arguments), str):
            remarks.append("have a tool call whose arguments are not JSON, and stay text")
    others = [*function.keys() - {"name", "arguments"}, *call.keys() - {"id", "type", "function"}]
    remarks += [f"have a tool call with a key {key!r}, which is not read" for key in sorted(others)]
    return ToolCall(function["name"], arguments, call | {"function": function})
