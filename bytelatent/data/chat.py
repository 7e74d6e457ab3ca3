"""Chat templates. They come with a model's files, so they run in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from itertools import count
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bytelatent.core.errors import UserError
from bytelatent.data.tokenizers import HuggingFaceTokenizer, Tokenizer

Message = Mapping[str, str]

_PRIVATE_USE = 0xF0000


def encode_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """The conversation, then the opening of the assistant's turn."""
    if not isinstance(tokenizer, HuggingFaceTokenizer) or tokenizer.chat_template is None:
        raise UserError(
            "This tokenizer has no chat template. Use an instruction-tuned model, "
            "or give the prompt as plain text."
        )
    if not messages or not all(map(_is_message, messages)):
        raise UserError('A conversation is a list such as [{"role": "user", "content": "Hi"}].')
    # The template's special tokens count, but a message's must not: mark a cut through those.
    everything = tokenizer.chat_template + "".join(message["content"] for message in messages)
    cut = next(mark for mark in map(chr, count(_PRIVATE_USE)) if mark not in everything)

    def disarmed(text: str) -> str:
        for spelling in tokenizer.specials.values():
            text = text.replace(spelling, spelling[0] + cut + spelling[1:])
        return text

    try:
        text = _compile(tokenizer.chat_template).render(
            messages=[{**each, "content": disarmed(each["content"])} for each in messages],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            **tokenizer.named_tokens,
        )
    except (TemplateError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"The chat template refuses this conversation: {error}") from None
    return [token for part in text.split(cut) for token in tokenizer.encode_with_specials(part)]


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
