"""The arithmetic and the tests of a shell. Each gives None for what it cannot decide."""

import ast
import operator
from collections.abc import Callable
from typing import Any

_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),  # toward zero
    ast.Mod: operator.mod,
    ast.Pow: lambda a, b: a**b if 0 <= b <= 64 else None,
}
_OF_TEXT = {"=": operator.eq, "==": operator.eq, "!=": operator.ne}
_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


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
                return int(_ARITHMETIC[type(sign)](value_of(left), value_of(right)))
        raise ValueError(node)

    try:
        return value_of(ast.parse(" ".join(expression.split()), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, TypeError, ZeroDivisionError):
        return None


def decide(test: list[str]) -> bool | None:
    """`test` is what stands between the brackets. Files and patterns are not looked at."""
    match test:
        case ["!", *rest]:
            return None if (outcome := decide(rest)) is None else not outcome
        case ["-z" | "-n" as sign, text]:
            return bool(text) == (sign == "-n")
        case [left, sign, right] if sign in _OF_TEXT and not set(right) & set("*?["):
            return bool(_OF_TEXT[sign](left, right))
        case [left, sign, right] if sign in _OF_NUMBERS and left.isdecimal() and right.isdecimal():
            return bool(_OF_NUMBERS[sign](int(left), int(right)))
    return None
