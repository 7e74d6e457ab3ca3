"""A conversation's tokens, and which of them are supervised."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.data.chat.layout import Layout, Skeleton, is_in
from bytelatent.data.chat.messages import (
    REASONING_KEYS,
    Message,
    as_json,
    functions_called,
    is_message,
    normalized,
    parsed,
    with_arguments,
)
from bytelatent.data.chat.sandbox import Budget
from bytelatent.data.chat.spans import Markers, Span, SpanFinder
from bytelatent.data.chat.template import ChatTemplate, Refusal, compiled
from bytelatent.data.chat.token_counts import TokenCounter
from bytelatent.data.tokenizers import TEMPLATE_FILE, TOOL_TEMPLATE_FILE, Tokenizer

# Our marks are rare ideographs. Unlike characters for private use, Python's repr leaves them alone.
_FIRST_MARK = 0x2A000
# For any tokenizer: "User: Hi\nAssistant: Hello", and its EOS.
_PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize ~ ': ' ~ message.content }}"
    "{{ (eos_token if message.role == 'assistant' else '') ~ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
# Values of data.chat_template that are no files. auto is plain only where the tokenizer has none.
NAMED_TEMPLATES = ("plain", "auto")
_SAMPLE_ARGUMENTS = {"sample": "of arguments"}
_KEYS_OF_ALL = {"role", "content", "tool_calls", *REASONING_KEYS}
# These only tie a result to its call, which most templates do by their order.
_KEYS_OF_RESULTS = {"name", "tool_call_id"}
_LOSSES = {
    "system": "some of the system text",
    "user": "some of a user's turn",
    "assistant": "some of a reply",
    "tool": "some of a tool's result",
}


def with_template(tokenizer: Tokenizer, template: str | None) -> Tokenizer:
    """The template becomes one of its files, and so travels with checkpoints and exports."""
    if template is None or (template == "auto" and tokenizer.chat_template is not None):
        return tokenizer
    try:
        is_named = template in NAMED_TEMPLATES
        text = _PLAIN if is_named else Path(template).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot use data.chat_template={template}: {error}. Give a Jinja file, or plain."
        ) from None
    compiled(text, template)
    files = {name: each for name, each in tokenizer.files.items() if name != TOOL_TEMPLATE_FILE}
    result = type(tokenizer)(files | {TEMPLATE_FILE: text.encode()})
    result.origins = tokenizer.origins | {TEMPLATE_FILE: template}
    return result


def ending_with_its_turns(tokenizer: Tokenizer) -> Tokenizer:
    """A base model's end tokens may lack the one with which its template ends a reply."""
    if tokenizer.name != "hf" or tokenizer.chat_template is None:
        return tokenizer
    with suppress(Refusal):
        if (end := _end_of_a_reply(tokenizer)) in tokenizer.specials.keys() - tokenizer.end_ids:
            settings = tokenizer.settings(file := "generation_config.json")
            settings["eos_token_id"] = [*tokenizer.end_ids, end]
            result = type(tokenizer)(tokenizer.files | {file: json.dumps(settings).encode()})
            result.origins = tokenizer.origins
            return result
    return tokenizer


def _end_of_a_reply(tokenizer: Tokenizer) -> int | None:
    question, reply = ({"role": role, "content": "Hi"} for role in ("user", "assistant"))
    exchange = ChatRenderer(tokenizer, [question, reply])
    tokens, _ = exchange.tokens_supervised_in([1], add_eos=False)
    # A template may end every message with one token, and only a whole reply with a second.
    following = exchange.whole_tokens()[len(tokens) :]
    if len(following) == 1 and following[0] in tokenizer.specials:
        without_reply = ChatRenderer(tokenizer, [question]).prompt_tokens()
        with_reply = ChatRenderer(tokenizer, [question, reply, question]).prompt_tokens()
        if following[0] in with_reply and following[0] not in without_reply:
            return following[0]
    return tokens[-1] if tokens else None


class ChatRenderer:
    """One conversation. The template's special tokens count as such, and a message's stay text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Message],
        tools: Any = None,
        thinking: bool | None = None,
        variables: Mapping[str, Any] | None = None,
        now: datetime | None = None,
    ) -> None:
        """`variables` are further ones for the template. `now` is the time that it may print."""
        self._tokenizer, self._template = tokenizer, _template_of(tokenizer, tools)
        if not messages or not all(map(is_message, messages)):
            raise UserError('A conversation is a list such as [{"role": "user", "content": "Hi"}].')
        given = json.dumps([messages, tools, variables], ensure_ascii=False, default=str)
        self._size = len(messages), len(given)
        everything = self._template.source + given
        unused = (mark for mark in map(chr, count(_FIRST_MARK)) if mark not in everything)
        self._cut, self._mark = next(unused), next(unused)
        self._markers = Markers(tokenizer.special_pattern, tokenizer.end_pattern)

        self.has_markers_as_text = False
        """Whether the conversation spells a special token, which stays text."""
        self.losses: list[str] = []
        """What the template has left out, such as "some of a reply"."""
        self.unread_keys: list[str] = []
        """Of messages, which the template has not looked at."""

        self._variables = {"tools": self._disarmed(tools), "documents": None}
        self._variables |= tokenizer.named_tokens
        self._variables["strftime_now"] = (now or datetime.now()).strftime
        if thinking is not None:
            self._variables["enable_thinking"] = thinking
        self._variables |= self._disarmed(variables or {})
        self.unread_variables = sorted(set(variables or {}) - self._template.variables)
        self._given = [normalized(message) for message in messages]

    @property
    def loses_text(self) -> bool:
        return bool(self.losses)

    def prompt_text(self) -> str:
        """As transformers' `apply_chat_template` gives it, with the generation prompt."""
        return self._render(self._messages, opens_turn=True).replace(self._cut, "")

    def prompt_tokens(self) -> list[int]:
        """The conversation, then the opening of the assistant's turn."""
        return self._encode(self._render(self._messages, opens_turn=True))

    def checked_prompt_tokens(self) -> list[int]:
        """The same, and it notes the `losses` as far as they can be told."""
        text, layout = self._laid_out(self._messages, opens_turn=True)
        if layout:
            self._note_losses(layout, opens_turn=True)
        else:
            lost = [each for each in self._messages if not is_in(each["content"], text)]
            self.losses = _losses_of(lost)
        return self._encode(text)

    def whole_tokens(self) -> list[int]:
        """With all that the template prints after the last turn."""
        return self._encode(self._render(self._messages, opens_turn=False))

    def tokens_supervised_in(
        self, turns: Sequence[int], add_eos: bool = True
    ) -> tuple[list[int], list[bool]]:
        """Up to the end of the last of these turns. Their text and terminators are supervised."""
        if not turns:
            return [], []
        text, layout = self._laid_out(self._messages[: turns[-1] + 1], opens_turn=False)
        if layout is None:
            raise self._template.refusal(
                "changes its own wording with the words of this conversation, "
                "so the assistant's cannot be told from the rest"
            )
        finder = self._note_losses(layout, opens_turn=False)
        spans = sorted(span for turn in turns for span in finder.spans(turn))
        text = text[: spans[-1].stop]
        tokens = self._encode(text)
        is_supervised = self._supervised(text, tokens, spans)
        if add_eos and tokens and tokens[-1] not in self._tokenizer.end_ids:
            # The model must learn to stop.
            return [*tokens, self._tokenizer.eos_id], [*is_supervised, True]
        return tokens, is_supervised

    @cached_property
    def _messages(self) -> list[Message]:
        """With calls' arguments in the form that the template takes: as objects, or as JSON."""
        messages = self._given
        if not any(map(functions_called, messages)):
            return self._disarmed(messages)
        sample = json.dumps(_SAMPLE_ARGUMENTS)
        from_objects = self._attempt(with_arguments(messages, lambda _: _SAMPLE_ARGUMENTS))
        from_strings = self._attempt(with_arguments(messages, lambda _: sample))
        if from_strings is not None and sample in from_strings:
            if from_objects is None:
                return self._disarmed(with_arguments(messages, as_json))
            if from_objects.replace(repr(_SAMPLE_ARGUMENTS), sample) == from_strings:
                return self._disarmed(messages)
        return self._disarmed(with_arguments(messages, parsed))

    def _laid_out(self, messages: Sequence[Message], opens_turn: bool) -> tuple[str, Layout | None]:
        watched = [_Watched(message) for message in messages]
        text = self._render(watched, opens_turn)
        self.unread_keys = sorted({key for message in watched for key in message.unread_keys()})
        # A placeholder in an empty turn shows where that turn is, but some templates skip those.
        for with_blanks in (True, False):
            skeleton = Skeleton(messages, self._template.tags, self._mark, with_blanks)
            rendered = self._attempt(skeleton.messages, opens_turn)
            if rendered is not None and (layout := skeleton.find_in(text, rendered)):
                return text, layout
        return text, None

    def _note_losses(self, layout: Layout, opens_turn: bool) -> SpanFinder:
        messages = layout.skeleton.messages
        finder = SpanFinder(layout, self._template, self._render, self._markers)
        turns = {piece.turn for piece in layout.lost_pieces()}
        calling = (turn for turn, message in enumerate(messages) if message.get("tool_calls"))
        turns.update(filter(finder.loses_calls, calling))
        self.losses = _losses_of(messages[turn] for turn in sorted(turns))
        for name in ("tools", "documents"):
            if self._variables[name]:
                without = self._attempt(self._messages[: len(messages)], opens_turn, **{name: None})
                if without == layout.text:
                    self.losses.append(f"their {name}")
        return finder

    def _supervised(self, text: str, tokens: list[int], spans: Iterable[Span]) -> list[bool]:
        counter = TokenCounter(text, tokens, self._encode)
        is_supervised, done = [False] * len(tokens), 0
        for start, stop, floor in spans:
            earliest = 0
            if done <= floor and not text[floor:start].strip():
                # Nothing parts the reply from the words before it, so a token may have both.
                before, is_exact = counter.count(floor)
                earliest = before if is_exact else before + 1
            first, _ = counter.count(max(start, done))
            done = max(stop, done)
            last, _ = counter.count(done)
            for place in range(max(first, earliest), last):
                is_supervised[place] = True
        return is_supervised

    def _attempt(
        self, messages: Sequence[Message], opens_turn: bool = False, **changes: Any
    ) -> str | None:
        try:
            return self._render(messages, opens_turn, **changes)
        except Refusal:
            return None

    def _render(self, messages: Sequence[Message], opens_turn: bool, **changes: Any) -> str:
        variables = self._variables | changes
        variables |= {"messages": messages, "add_generation_prompt": opens_turn}
        try:
            text = self._template.render(variables, Budget(*self._size))
        except Refusal:
            # ShareGPT lists functions bare, and some templates insist on OpenAI's wrapper.
            if not (wrapped := _wrapped(variables["tools"])):
                raise
            text = self._template.render(variables | {"tools": wrapped}, Budget(*self._size))
        for mark in (self._cut, self._mark) if "\\u" in text else ():
            text = text.replace(json.dumps(mark)[1:-1], mark)
        return text

    def _encode(self, text: str) -> list[int]:
        encode = self._tokenizer.encode_with_specials
        return [token for part in text.split(self._cut) if part for token in encode(part)]

    def _disarmed(self, value: Any) -> Any:
        """Marks a cut through whatever looks like a special token."""
        if isinstance(value, Mapping):
            return {self._disarmed(key): self._disarmed(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._disarmed(inner) for inner in value]
        if not (isinstance(value, str) and self._markers.specials.search(value)):
            return value
        self.has_markers_as_text = True
        text = value
        for spelling in self._tokenizer.specials.values():
            text = text.replace(spelling, spelling[0] + self._cut + spelling[1:])
        return type(value)(text)


class _Watched(dict[str, Any]):
    """A message that notes which of its keys a template has asked for."""

    def __init__(self, message: Message) -> None:
        super().__init__(message)
        self._asked: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)

    def unread_keys(self) -> set[str]:
        known = _KEYS_OF_ALL | _KEYS_OF_RESULTS if self["role"] == "tool" else _KEYS_OF_ALL
        return self.keys() - known - self._asked


def _losses_of(messages: Iterable[Message]) -> list[str]:
    roles = dict.fromkeys(message["role"] for message in messages)
    return [_LOSSES.get(role, "some of a turn") for role in roles]


def _template_of(tokenizer: Tokenizer, tools: Any) -> ChatTemplate:
    """As in transformers, a tokenizer may have another template for conversations with tools."""
    templates = tokenizer.chat_templates
    name = "tool_use" if tools is not None and "tool_use" in templates else "default"
    if name not in templates:
        raise UserError(
            "This tokenizer has no chat template. Use an instruction-tuned model or plain "
            "text, or in training, set data.chat_template to plain or to a Jinja file."
        )
    return compiled(*templates[name])


def _wrapped(tools: Any) -> list[Any]:
    """Nothing unless all of the tools are bare functions."""
    if isinstance(tools, list) and all(isinstance(t, Mapping) and "name" in t for t in tools):
        return [{"type": "function", "function": tool} for tool in tools]
    return []
