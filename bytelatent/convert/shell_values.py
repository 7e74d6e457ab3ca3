"""The values of a shell: its arithmetic, its tests, and marks for what only running would tell.

An unknown value stays in the text, between ⟦ and ⟧. An unknown number or outcome is None.
"""

import ast
import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

UNKNOWN = re.compile(r"⟦([^⟧]*)⟧")
# As in DATA=<Specify path>. Without the space, it might be a token such as <think>.
_BLANK = re.compile(r"(?<!<)<([A-Za-z][\w.,/-]*(?: [\w.,/-]+)+)(?<! \d)>")
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),  # toward zero
    ast.Mod: operator.mod,
    ast.Pow: lambda a, b: a**b if 0 <= b <= 64 else None,
}
_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def is_unknown(text: str) -> bool:
    return "⟦" in text


def unknown(source: str) -> str:
    words = re.sub("[⟦⟧]", "", source).split()
    return "⟦" + "\N{NO-BREAK SPACE}".join(words) + "⟧"  # so that it stays one word


def with_blanks_marked(script: str) -> str:
    """An example leaves blanks for its reader, which a shell would take for redirections."""
    return _BLANK.sub(lambda blank: unknown(blank[0]), script)


def calculate(expression: str, variable: Callable[[str], str]) -> int | None:
    def value_of(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return int(variable(name))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value_of(operand)
            case ast.BinOp(left=left, op=sign, right=right):
                number = int(_ARITHMETIC[type(sign)](value_of(left), value_of(right)))
                if number.bit_length() < 64:  # beyond which a shell wraps around
                    return number
        raise ValueError(node)

    try:
        return value_of(ast.parse(" ".join(expression.split()), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError):
        return None


def either(*outcomes: bool | None) -> bool | None:
    return True if True in outcomes else None if None in outcomes else False


def both(*outcomes: bool | None) -> bool | None:
    return False if False in outcomes else None if None in outcomes else True


def negated(outcome: bool | None) -> bool | None:
    return None if outcome is None else not outcome


def matches(text: str, pattern: str) -> bool | None:
    if pattern == "*":
        return True
    return None if is_unknown(text + pattern) else fnmatchcase(text, pattern)


def decide(test: list[str], has_patterns: bool) -> bool | None:
    """`test` stands between the brackets; only double ones have patterns. No file is looked at."""
    for signs, join in ((("||", "-o"), either), (("&&", "-a"), both)):
        if at := next((n for n, word in enumerate(test) if word in signs), None):
            return join(decide(test[:at], has_patterns), decide(test[at + 1 :], has_patterns))
    match test:
        case ["!", *rest]:
            return negated(decide(rest, has_patterns))
        case _ if any(map(is_unknown, test)):
            return None
        case [text] if not text.startswith("("):
            return bool(text)
        case ["-z" | "-n" as sign, text]:
            return bool(text) == (sign == "-n")
        case [left, "=" | "==" | "!=" as sign, right]:
            is_equal = fnmatchcase(left, right) if has_patterns else left == right
            return is_equal == (sign != "!=")
        case [left, sign, right] if sign in _OF_NUMBERS and left.isdecimal() and right.isdecimal():
            return bool(_OF_NUMBERS[sign](int(left), int(right)))
    return None
