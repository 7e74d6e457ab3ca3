"""What a user subclasses to give the model tools, or a partner to talk to."""

from collections.abc import Mapping, Sequence
from typing import Any

from bytelatent.core.built_ins import ENVIRONMENTS
from bytelatent.core.errors import UserError
from bytelatent.core.registry import check_options
from bytelatent.data.chat.messages import Message
from bytelatent.objectives.online_config import EnvironmentConfig


class Environment:
    """Answers the model's turns in one completion. Each of its methods may be async.

    The library only hands it the model's text. Whatever is done with that text, `step` does.
    """

    stop: Sequence[str] = ()
    """Strings that end a turn, and stay in its text. It is read from the class."""

    def __init__(self, prompt: str | Sequence[Message], record: Mapping[str, Any]) -> None:
        self.prompt = prompt
        self.record = record

    def step(self, text: str) -> str | Sequence[Message] | None:
        """The result of the turn that the model has just written, or None to end the completion.

        Messages go through the chat template. Text becomes a tool's message if the model has ended
        its turn in a chat, and otherwise follows its words directly. So does an exception.
        """
        raise NotImplementedError

    def reward(self, completion: str) -> float | None:
        """Optional: of the whole completion, given all that the model wrote. None abstains."""
        return None

    def close(self) -> None:
        """Optional: is called last."""


def environment_class(config: EnvironmentConfig) -> type[Environment]:
    assert config.name is not None
    found = ENVIRONMENTS.find(config.name, "objective.environment.name")
    who = f"The environment {config.name}"
    if not (isinstance(found, type) and issubclass(found, Environment)):
        raise UserError(f"{who} must be a subclass of bl.Environment.")
    if found.step is Environment.step:
        raise UserError(f"{who} needs its own `step`.")
    is_list = isinstance(found.stop, list | tuple)
    if not (is_list and all(isinstance(each, str) and each for each in found.stop)):
        raise UserError(f'{who} must have a list of strings as `stop`, such as ["</call>"].')
    key = "A call with (prompt, record) and objective.environment.options"
    check_options(found, key, "", {}, **config.options)
    return found


def gives_reward(config: EnvironmentConfig) -> bool:
    return config.name is not None and environment_class(config).reward is not Environment.reward
