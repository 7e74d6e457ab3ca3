"""What a completion is worth."""

import math
import runpy
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.data.chat.messages import parsed, with_arguments
from bytelatent.data.examples import shapes
from bytelatent.data.examples.numbers import expected_number, final_number
from bytelatent.generation.text_model import Prompt

# The prompt (text, or a list of messages), the completion and the whole record -> a reward.
RewardFunction = Callable[[Prompt, str, Mapping[str, Any]], float]


@dataclass(frozen=True)
class Question:
    tokens: list[int]
    prompt: Prompt
    record: Mapping[str, Any]
    place: str

    @classmethod
    def of(cls, tokens: list[int], note: Mapping[str, Any], as_chat: bool) -> "Question":
        opening = shapes.prompt(shapes.tidied(note["record"]), as_chat)
        prompt: Prompt
        if isinstance(opening, shapes.Text):
            prompt = opening.prompt
        else:
            prompt = with_arguments(opening.messages, parsed)
        return cls(tokens, prompt, note["record"], note["place"])


def verifier(prompt: Prompt, completion: str, record: Mapping[str, Any]) -> float:
    return float(final_number(completion) == expected_number(shapes.tidied(record)))


def load_function(name: str) -> RewardFunction:
    """`name` is file.py:function."""
    file, _, function = name.rpartition(":")
    try:
        found = runpy.run_path(str(Path(file).expanduser())).get(function)
    except Exception as error:  # the user's own code
        raise UserError(f"objective.reward.function: cannot run {file}: {error!r}") from error
    if not callable(found):
        raise UserError(f"objective.reward.function: {file} has no function {function}.")
    return found


def call_each(functions: Sequence[RewardFunction], question: Question, completion: str) -> float:
    """The sum of their rewards."""
    total = 0.0
    for function in functions:
        who = f"The reward function {getattr(function, '__name__', function)}"
        case = f"{question.place}, with the completion {completion[:200]!r}"
        try:
            reward = function(question.prompt, completion, question.record)
        except Exception as error:  # the user's own code
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"{who} raised {error!r} at {frame.filename}, line {frame.lineno}, for {case}. "
                "Mend it, and run the command again."
            ) from error
        if not _is_finite(reward):
            raise UserError(
                f"{who} returned {reward!r} for {case}. It must return a finite number."
            )
        total += float(reward)
    return total


def _is_finite(reward: Any) -> bool:
    try:
        return math.isfinite(reward)
    except (TypeError, ValueError, OverflowError):
        return False
