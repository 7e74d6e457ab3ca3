"""Recognises a record by its fields. What it cannot use, it refuses with a `BadRecord`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from bytelatent.data.chat import Message
from bytelatent.data.examples.fields import CONVERSATIONS, STRUCTURED, Fields, without_nulls
from bytelatent.data.examples.tools import (
    has_a_tables_turns,
    has_been_in_a_table,
    has_whole_floats,
    read_tools,
    without_null_arguments,
)
from bytelatent.data.examples.turns import Turn, read_turns, truth_of
from bytelatent.data.formats.streams import BadRecord

_QUESTIONS = ("instruction", "question", "problem", "prompt")
_ADDITIONS = ("context", "input")
_REPLIES = ("completion", "output", "response", "solution", "answer")
_SYSTEM_TEXTS = ("system", "instructions")
_SIDES = ("chosen", "rejected")
# Every field that some shape reads.
READ = {
    *(*CONVERSATIONS, *STRUCTURED, *_QUESTIONS, *_ADDITIONS, *_REPLIES, *_SYSTEM_TEXTS, *_SIDES),
    *("ctx", "label", "documents", "dialog"),
}
_VERDICTS = {"+": True, "-": False, "-1": False, "-1.0": False}


class Dropped(Exception):
    """A sound record that gives nothing to learn from. It is counted under this reason."""


@dataclass(frozen=True)
class Chat:
    """What every form of conversation becomes, under every objective."""

    turns: list[Turn]
    first_reply: int = 0
    """The assistant's turns before this one are part of the prompt."""
    tools: Any = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""

    @property
    def messages(self) -> list[Message]:
        return [turn.for_template() for turn in self.turns]

    @property
    def replies(self) -> list[int]:
        numbers = range(self.first_reply, len(self.turns))
        return [number for number in numbers if self.turns[number].role == "assistant"]

    @property
    def supervised_turns(self) -> list[int]:
        return [number for number in self.replies if self.turns[number].is_trained]

    def then(self, replies: list[Turn]) -> "Chat":
        return replace(self, turns=[*self.turns, *replies], first_reply=len(self.turns))


@dataclass(frozen=True)
class Text:
    prompt: str
    completion: str = ""
    is_bare: bool = False
    """The two are tokenized apart, and nothing ends them."""


Exchange = Chat | Text


def tidied(record: Mapping[str, Any]) -> Fields:
    return record if isinstance(record, Fields) else Fields(record)


def demonstration(record: Mapping[str, Any], as_chat: bool) -> Exchange:
    fields = tidied(record)
    if "chosen" in fields:
        chosen, _ = pair(fields, as_chat)
        fields.mark("rejected", is_read=False)
        return chosen
    if {"ctx", "endings", "label"} <= fields.keys():
        endings, label = fields["endings"], str(fields["label"]).removesuffix(".0")
        if not (isinstance(endings, list) and label.isdecimal() and int(label) < len(endings)):
            raise BadRecord(f"its label {label!r} is not the number of one of its endings.")
        return Text(fields.text("ctx"), str(endings[int(label)]), is_bare=True)
    is_desirable = truth_of(fields.peek("label"))
    if is_desirable is False:
        raise Dropped("are labelled false")
    fields.mark("label", is_read=bool(is_desirable))
    opening = _opening(fields, as_chat)
    name = fields.first_of(_REPLIES)
    is_conversation = _conversation_field(fields) is not None
    is_answered = isinstance(opening, Chat) and opening.turns[-1].role == "assistant"
    # A prompt may end with the assistant too, and then its completion is still what is taught.
    if opening is not None and is_answered and (is_conversation or name != "completion"):
        return opening
    if opening is not None and name is not None:
        whole = _answered(opening, fields, name)
        is_text = not isinstance(fields.peek(name), list | dict)
        if isinstance(whole, Chat) and is_text and "history" in fields:
            return replace(whole, first_reply=0)  # Alpaca's earlier replies are supervised too.
        return whole
    if opening is not None and is_conversation:
        return opening
    raise _unknown(
        fields,
        "messages; conversations; instruction and output; prompt and completion; "
        "question and answer; or ctx, endings and label",
    )


def pair(record: Mapping[str, Any], as_chat: bool) -> tuple[Exchange, Exchange]:
    fields = tidied(record)
    if not set(_SIDES) <= fields.keys():
        raise _unknown(fields, "chosen and rejected, with a prompt or as whole conversations")
    if all(isinstance(fields[name], list) for name in _SIDES):
        chosen, rejected = (_turns(fields, name) for name in _SIDES)
        has_prompt = [side[0].role in ("system", "user") for side in (chosen, rejected)]
        if all(has_prompt):
            return _whole_conversations(chosen, rejected, fields)
        if any(has_prompt):
            raise BadRecord("one of its sides begins with the prompt, and the other does not.")
    opening = _opening(fields, as_chat or not isinstance(fields["chosen"], str))
    if opening is not None:
        if isinstance(opening, Text) and not opening.prompt.strip():
            fields.remarks.append("have an empty prompt")
        opening = _without_a_side(opening, fields)
        return _answered(opening, fields, "chosen"), _answered(opening, fields, "rejected")
    if nulls := sorted(fields.nulls & {*CONVERSATIONS, *_QUESTIONS, "input"}):
        raise BadRecord(f"its {nulls[0]} is empty, so its sides answer nothing.")
    if any(map(fields.has_value, ("system", "context", "history"))):
        raise _unknown(fields, "a prompt, question, instruction or input beside the two sides")
    # Each side has the prompt in it.
    texts = [fields.text(name) for name in _SIDES]
    cut = max(0, *(commonprefix(texts).rfind(space) for space in " \n"))
    return Text(texts[0][:cut], texts[0][cut:]), Text(texts[1][:cut], texts[1][cut:])


def prompt(record: Mapping[str, Any], as_chat: bool) -> Exchange:
    """Without any last reply."""
    fields = tidied(record)
    opening = _opening(fields, as_chat)
    if opening is None and fields.keys() & {"chosen", "ctx"}:
        opening = demonstration(fields, as_chat)
    if opening is None:
        raise _unknown(fields, "prompt, question, instruction, messages or conversations")
    if isinstance(opening, Text):
        return Text(opening.prompt)
    if opening.turns[-1].role == "assistant":
        opening = replace(opening, turns=opening.turns[:-1])
        if isinstance(fields.peek("prompt"), list) and not _conversation_field(fields):
            fields.remarks.append("have a prompt that ends with the assistant, and lose that turn")
    if not opening.turns:
        raise BadRecord("it has nothing before the assistant's turn.")
    return opening


def judged_steps(
    fields: Fields, placeholder: str, right: str
) -> tuple[str, list[tuple[str, bool]]]:
    """The problem, and each step with whether it is right."""
    if "input" in fields and isinstance(fields.peek("label"), str):  # as Math-Shepherd has them
        *steps, _ = fields.text("input").split(placeholder)
        label, marks, at = fields.text("label"), [], 0
        for step in steps:
            if not label.startswith(step, at):
                raise BadRecord(f"its label is not its input with a mark for each {placeholder}.")
            at += len(step)
            marks.append(label.startswith(right, at))
            at += 1
        return "", list(zip(steps, marks, strict=True))
    texts = fields.get(fields.first_of(("completions", "steps")) or "")
    labels = fields.get("labels")
    name = fields.first_of(("prompt", "question", "problem"))
    if name is None or not isinstance(texts, list) or not isinstance(labels, list):
        raise _unknown(fields, "prompt, completions and labels; or input and label")
    verdicts = [_VERDICTS.get(str(label), truth_of(label)) for label in labels]
    if len(texts) != len(labels) or None in verdicts:
        raise BadRecord(f"it needs one label, true or false, for each of its {len(texts)} steps.")
    judged = zip(texts, verdicts, strict=True)
    return fields.text(name), [(f"\n{text} ", bool(verdict)) for text, verdict in judged]


def _without_a_side(opening: Exchange, fields: Fields) -> Exchange:
    """Some sets end the conversation with the chosen reply, which would give the answer away."""
    if isinstance(opening, Text) or len(opening.turns) < 2:
        return opening
    *earlier, last = opening.turns
    sides = [_answered(opening, fields, name) for name in _SIDES]
    if any(isinstance(side, Chat) and side.turns[side.first_reply :] == [last] for side in sides):
        return replace(opening, turns=earlier)
    return opening


def _whole_conversations(
    chosen: list[Turn], rejected: list[Turn], fields: Fields
) -> tuple[Chat, Chat]:
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    # Many sets repeat the prompt in a field of its own.
    for name in fields.keys() & {*_QUESTIONS, "input"}:
        repeated = fields.peek(name)
        as_messages = [turn.for_template() for turn in chosen[:shared]]
        if repeated == as_messages or any(repeated == turn.content for turn in chosen):
            fields.mark(name, is_read=True)
    return _chat(chosen, fields, shared), _chat(rejected, fields, shared)


def _opening(fields: Fields, as_chat: bool) -> Exchange | None:
    """All that comes before the field with the reply."""
    if name := _conversation_field(fields):
        return _chat(_turns(fields, name), fields)
    if isinstance(fields.peek("prompt"), list | dict):
        return _chat(_turns(fields, "prompt"), fields)
    question = fields.first_of(_QUESTIONS)
    if question is None and isinstance(fields.peek("input"), list):  # OpenAI's Responses API
        return _chat(_turns(fields, "input"), fields)
    if question is None and not fields.has_value("input"):
        return None
    needs_turns = any(map(fields.has_value, ("system", "history", *_ADDITIONS)))
    if question == "prompt" and not (as_chat or needs_turns):
        return Text(fields.text(question))
    names = [question, *_ADDITIONS] if question else _ADDITIONS
    parts = [fields.text(name) for name in names if name in fields]
    return _chat([*_history(fields), Turn("user", "\n".join(filter(None, parts)))], fields)


def _conversation_field(fields: Fields) -> str | None:
    if name := fields.first_of(CONVERSATIONS):
        return name
    # This is Llama 3's word. Other sets keep plain text under it.
    dialog = fields.peek("dialog")
    has_turns = isinstance(dialog, list) and any(isinstance(turn, dict) for turn in dialog)
    return "dialog" if has_turns else None


def _turns(fields: Fields, name: str) -> list[Turn]:
    turns = read_turns(fields[name], name, fields.remarks)
    tools = fields.peek("tools") or fields.peek("functions")
    is_tabled = has_been_in_a_table(tools) or has_a_tables_turns(fields[name])
    if not (is_tabled or fields.is_a_tables_row):
        return turns
    if has_whole_floats([call.arguments for turn in turns for call in turn.calls]):
        fields.remarks.append(
            "have an argument such as 1.0, which a table may have made of 1 "
            "(arguments that are stored as JSON text stay as they are)"
        )
    return [without_null_arguments(turn) for turn in turns]


def _chat(turns: list[Turn], fields: Fields, first_reply: int = 0) -> Chat:
    # Only in OpenAI's Responses API is `instructions` the system text.
    name = "instructions" if isinstance(fields.peek("input"), list) else "system"
    if name in fields and turns[0].role == "system":
        fields.mark(name, is_read=fields.peek(name) == turns[0].content)
    elif fields.has_value(name):
        system = {"role": "system", "content": fields[name]}
        turns = [*read_turns(system, name, fields.remarks), *turns]
        first_reply += bool(first_reply)
    if any(turn.role == "user" and not turn.content.strip() for turn in turns):
        fields.remarks.append("have a user's turn that is empty")
    tools = read_tools(fields)
    if has_been_in_a_table(tools):
        tools = without_nulls(tools)
    return Chat(turns, first_reply, tools, _template_variables(fields))


def _template_variables(fields: Fields) -> dict[str, Any]:
    """As TRL takes them."""
    variables = fields.get("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise BadRecord("its chat_template_kwargs is not an object.")
    documents = fields.peek("documents")
    if documents and isinstance(documents, list) and all(isinstance(d, dict) for d in documents):
        variables = {"documents": fields["documents"], **variables}
    return {name: value for name, value in variables.items() if value is not None}


def _history(fields: Fields) -> list[Turn]:
    """Alpaca's earlier exchanges."""
    history = fields.get("history") or []
    if isinstance(history, list) and history and all(isinstance(each, dict) for each in history):
        return _turns(fields, "history")
    if not isinstance(history, list) or not all(map(_is_exchange, history)):
        raise BadRecord("its history is not a list of [question, answer] pairs.")
    turns = []
    for question, answer in history:
        turns += [Turn("user", str(question)), Turn("assistant", str(answer))]
    return turns


def _is_exchange(value: Any) -> bool:
    is_pair = isinstance(value, list) and len(value) == 2
    return is_pair and all(isinstance(text, str | int | float) for text in value)


def _answered(opening: Exchange, fields: Fields, name: str) -> Exchange:
    if isinstance(fields[name], list | dict):
        if isinstance(opening, Text):
            opening = _chat([Turn("user", opening.prompt)], fields)
        return opening.then(_turns(fields, name))
    reply = fields.text(name)
    if isinstance(opening, Text):
        return Text(opening.prompt, reply)
    return opening.then([Turn("assistant", reply)])


def _unknown(fields: Fields, expected: str) -> BadRecord:
    hint = ""
    if "text" in fields:
        hint = " Plain text is for objective=next_token, or objective.records=text."
    return BadRecord(
        f"its fields {str(list(fields)[:10])[:200]} are no shape that this objective reads. "
        f"It takes: {expected}.{hint}"
    )
