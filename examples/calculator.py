"""A calculator for reinforcement learning. The model writes <calc>12*(3+4)</calc>, and reads 84.

python -m apps.train +experiment=grpo 'plugins=[examples/calculator.py]' \
    objective.environment.name=calculator objective.reward.verifier=true
"""

import ast
import operator
from fractions import Fraction
from typing import Any

import bytelatent as bl

OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
LONGEST_EXPRESSION = 200


@bl.register_environment("calculator")
class Calculator(bl.Environment):
    stop = ("</calc>",)

    def step(self, text: str) -> str | None:
        call, end, _ = text.partition("</calc>")
        if not end:  # The model has given its answer.
            return None
        # If this raises, the model reads the error, and may try again.
        return f"{calculate(call.rpartition('<calc>')[2])}\n"


@bl.register_reward("few_calls")
def few_calls(
    prompt: Any, completion: str, record: Any, turns: list[dict[str, str]], free_calls: int = 1
) -> float:
    """Takes 1 off for each further call."""
    calls = sum(turn["role"] == "tool" for turn in turns)
    return -max(0, calls - free_calls)


def calculate(expression: str) -> Fraction:
    """The model's text is parsed and never run, so only these four operators can happen."""
    if len(expression) > LONGEST_EXPRESSION:
        raise ValueError("too long")
    return value_of(ast.parse(expression.strip(), mode="eval").body)


def value_of(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -value_of(operand)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value_of(left), value_of(right))
    raise ValueError("only numbers and + - * /")
