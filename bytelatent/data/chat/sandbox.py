"""Jinja's sandbox keeps a template from the machine. This one also limits its time and memory."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# A real template takes milliseconds, and adds a few thousand characters to a conversation.
# Some look at all later turns for each turn, so the time grows with the conversation.
SECONDS = 1.0
SECONDS_PER_TURN = 0.01
SECONDS_PER_CHARACTER = 1e-7
CHARACTERS = 1_000_000
CHARACTERS_PER_CHARACTER = 16

_OUTPUTS_OF_WORKING_ROOM = 64
_GRACE_SECONDS = 0.5
_POINTER_BYTES = 8
# The filters and methods of which a number among the arguments sets the size of the result.
_WIDENING = ("center", "ljust", "rjust", "zfill", "batch", "slice", "round")
_INDENTING = ("indent", "expandtabs", "tojson")
_FORMATTING = ("%", "format", "format_map")
_FORMAT_WIDTH = re.compile(r"[%:][^%:\d\s]{0,3}(?:\d*\.)?(\d{1,30})")


class OverLimit(Exception):
    """Says which limit the template has passed."""


class Budget:
    """What one rendering of a conversation of this size may spend."""

    def __init__(self, turns: int, characters: int) -> None:
        self._seconds = SECONDS + SECONDS_PER_TURN * turns + SECONDS_PER_CHARACTER * characters
        self.longest = CHARACTERS + CHARACTERS_PER_CHARACTER * characters
        self._room = _OUTPUTS_OF_WORKING_ROOM * self.longest
        # Only CPU time counts, so a busy machine refuses nothing. The wall clock is cheaper to
        # read, and tells when to look.
        self._next_look = time.monotonic() + self._seconds
        self._deadline = time.thread_time() + self._seconds
        self._has_grace = True

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _BUDGET.set(self)
        try:
            yield
        finally:
            _BUDGET.reset(token)

    def check_time(self) -> None:
        if time.monotonic() < self._next_look:
            return
        left = self._deadline - time.thread_time()
        if left <= 0:
            if not self._has_grace:
                raise OverLimit(f"has not ended after {self._seconds:.0f} s")
            # One long pause may have been the garbage collector's.
            self._has_grace, left = False, _GRACE_SECONDS
            self._deadline = time.thread_time() + left
        self._next_look = time.monotonic() + left

    def check_size(self, size: int) -> None:
        if size > self.longest:
            raise OverLimit(f"makes more than {self.longest:,} characters")

    def charge(self, value: Any) -> Any:
        """For a value that the template has made."""
        self.check_time()
        if isinstance(value, str):
            self.check_size(len(value))
            self._room -= len(value)
        elif isinstance(value, list | tuple | dict):
            self.check_size(self.printed_size(value))
            self._room -= _POINTER_BYTES * len(value)
        if self._room < 0:
            most = _OUTPUTS_OF_WORKING_ROOM * self.longest
            raise OverLimit(f"works through more than {most:,} characters")
        return value

    def printed_size(self, value: Any) -> int:
        """Roughly. A list that holds another twice is small in memory, but not in print."""
        size, waiting = 0, [value]
        while waiting and size <= self.longest:
            item = waiting.pop()
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, list | tuple | dict):
                size += len(item)
                waiting.extend(item.values() if isinstance(item, dict) else item)
            elif isinstance(item, int):
                size += item.bit_length()
        return size

    def check_growth(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Before an operation that could fill the memory in one step."""
        numbers = [abs(each) for each in arguments if isinstance(each, int)]
        texts = [each for each in arguments if isinstance(each, str)]
        if name in _WIDENING:
            self.check_size(sum(numbers))
        elif name in _INDENTING:
            width = sum(numbers) + sum(map(len, texts))
            self.check_size(width and width * self.printed_size(subject) // _POINTER_BYTES)
        elif name in _FORMATTING and isinstance(subject, str):
            self.check_size(sum(map(int, _FORMAT_WIDTH.findall(subject))))
        elif name == "replace" and isinstance(subject, str) and len(texts) == 2:
            self.check_size(subject.count(texts[0]) * len(texts[1]))
        elif name == "join" and arguments:
            # The method is the separator's, and the filter is the items'.
            both = (subject, arguments[0])
            if all(isinstance(each, Sized) for each in both):
                self.check_size(len(subject) * len(arguments[0]))
        elif name == "*":
            for repeated, times in ((subject, arguments[0]), (arguments[0], subject)):
                if isinstance(times, int) and isinstance(repeated, str | list | tuple):
                    self.check_size(self.printed_size(repeated) * times)
            if isinstance(subject, int) and numbers:
                self.check_size(subject.bit_length() + numbers[0].bit_length())
        elif name == "**" and isinstance(subject, int) and numbers:
            self.check_size(subject.bit_length() * numbers[0])


# Unset while a template is compiled, which keeps Jinja from working out constants then.
_BUDGET: ContextVar[Budget] = ContextVar("budget")


class LimitedSandbox(ImmutableSandboxedEnvironment):
    """Its templates are rendered with a `Budget` in force."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: dict[str, Callable[..., Any]], **settings: Any) -> None:
        super().__init__(**settings)
        del self.globals["lipsum"]
        every_filter = {**self.filters, **filters}
        self.filters = {name: _limited(name, each) for name, each in every_filter.items()}
        self.filters["_timed"] = _timed
        self.filters["_charged"] = lambda value: _BUDGET.get().charge(value)

    def limited_template(self, tree: nodes.Template) -> Template:
        return self.from_string(_Metering().visit(tree).set_environment(self))

    def concat(self, pieces: Iterable[str]) -> str:
        """Jinja joins the output with this, and that of each macro and block."""
        budget, kept, size = _BUDGET.get(), [], 0
        for piece in pieces:
            kept.append(piece)
            size += len(piece)
            budget.check_size(size)
        return budget.charge("".join(kept))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _BUDGET.get()
        budget.check_time()
        # The sandbox hands out a wrapper in place of str.format.
        method = getattr(function, "__wrapped__", function)
        if isinstance(subject := getattr(method, "__self__", None), str):
            budget.check_growth(method.__name__, subject, [*args, *kwargs.values()])
        return budget.charge(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _BUDGET.get()
        if operator != "+":
            budget.check_growth(operator, left, [right])
        return budget.charge(self.binop_table[operator](left, right))


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja passes some filters its environment or context ahead of their subject.
    first = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        budget = _BUDGET.get()
        if name == "join" and isinstance(args[first], Iterator):
            args = (*args[:first], list(args[first]), *args[first + 1 :])
        if kwargs or len(args) > first + 1:
            budget.check_growth(name, args[first], [*args[first + 1 :], *kwargs.values()])
        return budget.charge(function(*args, **kwargs))

    return limited


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    budget = _BUDGET.get()
    for item in items:
        budget.check_time()
        yield item


class _Metering(NodeTransformer):
    """Reports to the budget what the sandbox has no hook for: loops, `~` and literal lists."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("_timed", node.iter)
        return node

    def visit_Concat(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        is_assigned_to = getattr(node, "ctx", "load") != "load"
        return node if is_assigned_to else _through("_charged", node)

    visit_List = visit_Tuple = visit_Dict = visit_Concat


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
