"""A chat template, with the settings and helpers that those written for transformers expect."""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes

from bytelatent.core.errors import UserError
from bytelatent.data.chat.sandbox import Budget, LimitedSandbox, OverLimit

LONGEST_SOURCE = 250_000  # Real templates have up to 20,000 characters.
REMEDY = "Mend the template, or set data.chat_template to another."

# Such as </think>, [THINK] or /no_think.
_TAG = re.compile(r"[^\w\s]+\w[^\s]*")


class Refusal(UserError):
    """Of one conversation, by the template."""


class ChatTemplate:
    """Templates come with a model's files, so they run in a sandbox."""

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        if len(source) > LONGEST_SOURCE:
            raise self._unusable(f"has more than {LONGEST_SOURCE:,} characters")
        sandbox = LimitedSandbox(
            {"tojson": _to_json},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols"],
        )
        sandbox.globals["raise_exception"] = _raise_exception
        # A generation block only labels its text.
        source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source)
        try:
            tree = sandbox.parse(source)
            constants = {str(node.value).strip() for node in tree.find_all(nodes.Const)}
            self.variables = {node.name for node in tree.find_all(nodes.Name)}
            self._template = sandbox.limited_template(tree)
        except (TemplateError, SyntaxError, ValueError, RecursionError) as error:
            place = f"line {error.lineno}: " if hasattr(error, "lineno") else ""
            raise self._unusable(f"is not valid Jinja ({place}{error})") from None
        tags = sorted(filter(_TAG.fullmatch, constants), key=lambda tag: (-len(tag), tag))
        self.tags = re.compile("|".join(map(re.escape, tags)) or "(?!)")
        """Finds what the template may look for in a message's text."""

    def render(self, variables: Mapping[str, Any], budget: Budget) -> str:
        try:
            with budget.in_force():
                return self._template.render(variables)
        except OverLimit as error:
            raise self._unusable(str(error)) from None
        except RecursionError:
            raise self._unusable("calls itself without end") from None
        except MemoryError:
            raise self._unusable("runs out of memory") from None
        except Exception as error:  # A template is a program, and can raise anything.
            kind = "" if isinstance(error, TemplateError) else f"{type(error).__name__}: "
            raise self.refusal(f"refuses this conversation: {kind}{str(error)[:300]}") from None

    def refusal(self, what: str) -> Refusal:
        return Refusal(f"The chat template {self.name} {what.rstrip('.')}. {REMEDY}")

    def _unusable(self, what: str) -> UserError:
        """Not a `Refusal`, since skipping the record would only repeat the cost."""
        return UserError(f"The chat template {self.name} {what}. {REMEDY}")


@cache
def compiled(source: str, name: str) -> ChatTemplate:
    return ChatTemplate(source, name)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if isinstance(value, str) and getattr(value, "is_json", False):
        return str(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
