"""Chat templates. They come with a model's files, so they run in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import count
from os.path import commonprefix
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bytelatent.core.errors import UserError
from bytelatent.data.tokenizers import TEMPLATE_FILE, Tokenizer

Message = Mapping[str, Any]

_PRIVATE_USE = 0xF0000
# For any tokenizer: "User: Hi\nAssistant: Hello", and its EOS.
_PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize ~ ': ' ~ message.content }}"
    "{{ (eos_token if message.role == 'assistant' else '') ~ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)


class Refusal(UserError):
    """Of one conversation, by the template."""


def with_template(tokenizer: Tokenizer, template: str | None) -> Tokenizer:
    """The template becomes one of its files, and so travels with checkpoints and exports."""
    if template is None:
        return tokenizer
    try:
        text = _PLAIN if template == "plain" else Path(template).expanduser().read_text("utf-8-sig")
        _compile(text)
    except (OSError, ValueError, TemplateError) as error:
        raise UserError(
            f"Cannot use data.chat_template={template}: {error}. Give a Jinja file, or plain."
        ) from None
    return type(tokenizer)(tokenizer.files | {TEMPLATE_FILE: text.encode()})


def ending_with_its_turns(tokenizer: Tokenizer) -> Tokenizer:
    """A base model's end tokens may lack the one with which its template ends a reply."""
    exchange = [{"role": role, "content": "Hi"} for role in ("user", "assistant")]
    with suppress(UserError):
        tokens, _ = ChatRenderer(tokenizer, exchange).tokens_supervised_in([1], add_eos=False)
        if tokens[-1] in tokenizer.specials.keys() - tokenizer.end_ids and tokenizer.name == "hf":
            settings = tokenizer.settings(file := "generation_config.json")
            settings["eos_token_id"] = [*tokenizer.end_ids, tokens[-1]]
            return type(tokenizer)(tokenizer.files | {file: json.dumps(settings).encode()})
    return tokenizer


class ChatRenderer:
    """One conversation. The template's special tokens count as such, and a message's stay text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Message],
        tools: Any = None,
        thinking: bool | None = None,
    ) -> None:
        if tokenizer.chat_template is None:
            raise UserError(
                "This tokenizer has no chat template. Use an instruction-tuned model or plain "
                "text, or in training, set data.chat_template to plain or to a Jinja file."
            )
        if not messages or not all(map(_is_message, messages)):
            raise UserError('A conversation is a list such as [{"role": "user", "content": "Hi"}].')
        self._tokenizer, self._template = tokenizer, _compile(tokenizer.chat_template)
        everything = tokenizer.chat_template + json.dumps(
            [messages, tools], ensure_ascii=False, default=str
        )
        unused = (mark for mark in map(chr, count(_PRIVATE_USE)) if mark not in everything)
        self._cut, self._stand_in = next(unused), next(unused)
        self._messages = self._disarmed(list(messages))
        self._variables = {
            "tools": self._disarmed(tools),
            "documents": None,
            **tokenizer.named_tokens,
        }
        self.loses_text = False
        """Whether the template has left out some of a supervised turn, such as its reasoning."""
        if thinking is not None:
            self._variables["enable_thinking"] = thinking

    def prompt_tokens(self) -> list[int]:
        """The conversation, then the opening of the assistant's turn."""
        return self._encode(self._render(self._messages, opens_turn=True))

    def prompt_text(self) -> str:
        """The same as text, as `apply_chat_template` gives it."""
        return self._render(self._messages, opens_turn=True).replace(self._cut, "")

    def tokens_supervised_in(
        self, turns: Sequence[int], add_eos: bool = True
    ) -> tuple[list[int], list[bool]]:
        """Up to the end of the last of these turns. Their text and terminators are supervised."""
        if not turns:
            return [], []
        text = self._render(self._messages[: turns[-1] + 1])
        spans = [self._span(text, turn, turns[-1]) for turn in turns]
        kept = "".join(text.split())
        self.loses_text = any(
            "".join(self._messages[n]["content"].split()) not in kept for n in turns
        )
        tokens = self._encode(text[: spans[-1][1]])
        is_supervised = [False] * len(tokens)
        for span in spans:
            first, last = (
                len(
                    tokens
                    if at == spans[-1][1]
                    else commonprefix([self._encode(text[:at]), tokens])
                )
                for at in span
            )
            is_supervised[first:last] = [True] * (last - first)
        if (
            add_eos and tokens and tokens[-1] not in self._tokenizer.end_ids
        ):  # it must learn to stop
            return [*tokens, self._tokenizer.eos_id], [*is_supervised, True]
        return tokens, is_supervised

    def _span(self, text: str, turn: int, last: int) -> tuple[int, int]:
        """Found by leaving the turn's text out, since templates may render a conversation's
        opening differently once more has been said."""
        messages = self._messages[: last + 1]
        if messages[turn].get("tool_calls"):
            return self._span_of_call(text, turn)
        messages[turn] = {"role": "assistant", "content": self._stand_in}
        before, found, after = self._render(messages).partition(self._stand_in)
        if not found:
            raise Refusal("The chat template leaves out the assistant's turns.")
        start = len(commonprefix([text, before]))
        if turn and text.startswith(prompt := self._render(messages[:turn], opens_turn=True)):
            start = len(prompt)
        stop = max(start, len(text) - len(commonprefix([text[::-1], after[::-1]])))
        rest = text[stop:].lstrip()
        ends = (each for each in self._tokenizer.specials.values() if rest.startswith(each))
        terminator = max(ends, key=len, default=None)
        return start, len(text) - len(rest) + len(terminator) if terminator else stop

    def _span_of_call(self, text: str, turn: int) -> tuple[int, int]:
        """Later turns may depend on a call, so it cannot be left out."""
        earlier, call = self._messages[:turn], self._messages[turn]
        so_far = self._render([*earlier, call]).rstrip()
        if (
            so_far
            == self._render([*earlier, {"role": "assistant", "content": call["content"]}]).rstrip()
        ):
            raise Refusal("The chat template has no form for tool calls. Set data.chat_template.")
        start = len(commonprefix([text, self._render(earlier, opens_turn=True)]))
        if text.startswith(so_far):
            return start, len(so_far)
        ends = filter(None, map(self._tokenizer.specials.get, self._tokenizer.end_ids))
        stops = (text.index(end, start) + len(end) for end in ends if end in text[start:])
        return start, min(stops, default=len(text))

    def _render(self, messages: Sequence[Message], opens_turn: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=opens_turn, **self._variables
            )
        except (TemplateError, TypeError, ValueError, OverflowError) as error:
            raise Refusal(f"The chat template refuses this conversation: {error}") from None

    def _encode(self, text: str) -> list[int]:
        encode = self._tokenizer.encode_with_specials
        return [token for part in text.split(self._cut) for token in encode(part)]

    def _disarmed(self, value: Any) -> Any:
        """Marks a cut through whatever looks like a special token."""
        if isinstance(value, Mapping):
            return {key: self._disarmed(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self._disarmed, value))
        for spelling in self._tokenizer.specials.values() if isinstance(value, str) else ():
            value = value.replace(spelling, spelling[0] + self._cut + spelling[1:])
        return value


def _is_message(message: object) -> bool:
    keys = ("role", "content")
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in keys)


@cache
def _compile(template: str) -> Template:
    """With the settings and helpers that templates written for transformers expect."""

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(value: Any, **options: Any) -> str:
        return json.dumps(value, **{"ensure_ascii": False, **options})

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    # A generation block only labels its text.
    template = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", template)
    return sandbox.from_string(re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", template))
