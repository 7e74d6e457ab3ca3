"""What a completion is worth."""

import inspect
import math
import runpy
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bytelatent.core.built_ins import REWARDS
from bytelatent.core.errors import UserError
from bytelatent.core.registry import check_options
from bytelatent.data.chat.messages import Message, parsed, with_arguments
from bytelatent.data.examples import shapes
from bytelatent.data.examples.numbers import expected_number, final_number
from bytelatent.posttrain.calling import Call, Failure

Prompt = str | Sequence[Message]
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

    @property
    def task(self) -> dict[str, Any]:
        """What an environment is told."""
        return {"prompt": self.prompt, "record": self.record, "place": self.place}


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


def registered_reward(name: str, options: Mapping[str, Any]) -> "Reward":
    function = REWARDS.find(name, "objective.reward.functions")
    wants_turns = "turns" in inspect.signature(function).parameters
    offered: dict[str, Any] = {"turns": []} if wants_turns else {}
    key = f"A call with (prompt, completion, record) and objective.reward.options.{name}"
    check_options(function, key, "", "", {}, **(offered | dict(options)))
    return Reward(name, name, partial(function, **options), wants_turns)


@dataclass(frozen=True)
class Reward:
    name: str
    """Under which it is weighted and logged."""
    title: str
    """By which an error names it."""
    function: Callable[..., Any]
    wants_turns: bool = False
    may_abstain: bool = True

    def call_for(self, question: Question, text: str, turns: Sequence[Message]) -> Call:
        extras = {"turns": turns} if self.wants_turns else {}
        # A group shares these, and a reward may change them, as by appending the reply to the chat.
        prompt, record = deepcopy((question.prompt, question.record))
        return partial(self.function, prompt, text, record, **extras)


def fault_of(outcome: Any, may_abstain: bool = True) -> str | None:
    """What is wrong with the outcome of a call that was to give a reward, if anything is."""
    if isinstance(outcome, Failure):
        return outcome.description
    if _is_finite(outcome) or (outcome is None and may_abstain):
        return None
    return f"returned {outcome!r:.200}"


def _is_finite(reward: Any) -> bool:
    try:
        return math.isfinite(reward)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
