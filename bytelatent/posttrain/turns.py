"""Completions of several turns, between which an environment answers.

Tokens are only ever appended. So the ids that were sampled are the ids that are trained, whether
or not the tokenizer would spell their text that way.
"""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.core.seeds import derive_seed
from bytelatent.data.chat.messages import Message, is_message
from bytelatent.data.examples import shapes
from bytelatent.data.examples.shapes import Chat
from bytelatent.generation.config import Sampling
from bytelatent.generation.text_model import TextModel
from bytelatent.objectives.online_config import EnvironmentConfig
from bytelatent.parallel.world import World
from bytelatent.posttrain.calling import Failure, call_all
from bytelatent.posttrain.environment import Environment, environment_class
from bytelatent.posttrain.result_tokens import tokens_between_turns
from bytelatent.posttrain.rewards import fault_of
from bytelatent.posttrain.sampling import Completion, Order, completion_of
from bytelatent.pretrained.loading import working_apart

logger = logging.getLogger(__name__)


@dataclass
class _Episode:
    """A completion in the making."""

    order: Order
    tokens: list[int] = field(default_factory=list)
    is_sampled: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    turns: list[Message] = field(default_factory=list)
    own_turns: list[str] = field(default_factory=list)
    tool_errors: int = 0
    has_ended: bool = False
    """By the model's end token or the environment's word, rather than at a limit."""
    is_over: bool = False

    @property
    def task(self) -> Mapping[str, Any]:
        assert self.order.task is not None
        return self.order.task

    @property
    def text(self) -> str:
        # The line break keeps the last number of one turn apart from the first of the next.
        return "\n".join(self.own_turns)

    @property
    def next_seed(self) -> int:
        turn = len(self.own_turns)
        return derive_seed(self.order.seed, "turn", turn) if turn else self.order.seed

    def add_turn(self, turn: Completion) -> None:
        self.tokens += turn.tokens
        self.is_sampled += [True] * len(turn.tokens)
        self.log_probs += turn.log_probs or []
        self.turns.append({"role": "assistant", "content": turn.text})
        self.own_turns.append(turn.text)
        self.is_over = not turn.has_ended

    def add_result(self, tokens: list[int], messages: Sequence[Message]) -> None:
        self.tokens += tokens
        self.is_sampled += [False] * len(tokens)
        self.turns += [{"role": each["role"], "content": each["content"]} for each in messages]

    def completion(self, reward: Any) -> Completion:
        fault = fault_of(reward)
        episode = {
            "turns": self.turns,
            "own_turns": len(self.own_turns),
            "tool_errors": self.tool_errors,
            "reward": None if fault or reward is None else float(reward),
            "reward_failure": fault,
        }
        log_probs = self.log_probs or None
        return Completion(
            self.tokens, self.text, self.has_ended, log_probs, self.is_sampled, episode
        )


def complete_in_turns(
    model: TextModel,
    world: World,
    sampling: Sampling,
    orders: Sequence[Order],
    config: EnvironmentConfig,
    with_log_probs: bool,
) -> list[Completion]:
    """Collective. In each round, the model writes a turn of every open episode, and is answered.

    An episode stays with one data rank, whose cache has its earlier turns. Ranks that split the
    model all sample it, and the first of them alone holds its environment.
    """
    kind = environment_class(config)
    # Decoding leaves special tokens out of a text, so those are watched for by their ids.
    special_stops = [id_ for id_, each in model.tokenizer.specials.items() if each in kind.stop]
    sampling = sampling.model_copy(update={"stop": list(kind.stop), "end_tokens": special_stops})
    episodes = [_Episode(order) for order in orders[world.data_rank :: world.layout.data]]
    host = _Host(config, model, sampling.max_new_tokens)
    try:
        with world.together():
            if world.leads_its_data:
                host.open(kind, episodes)
        with model.remembering():
            while world.sum_numbers({"open": sum(not each.is_over for each in episodes)})["open"]:
                with working_apart(model.decoder, world):
                    _sample_turns(model, sampling, episodes, with_log_probs)
                with world.together():
                    if world.leads_its_data:
                        host.answer(episodes)
                if world.size > world.layout.data:
                    episodes = world.gather_over_data(episodes)[world.data_rank]
        mine = host.finish(episodes) if world.leads_its_data else []
    finally:
        host.close()
    shares = world.gather_over_data(mine)
    return [shares[n % len(shares)][n // len(shares)] for n in range(len(orders))]


def _sample_turns(
    model: TextModel, sampling: Sampling, episodes: Sequence[_Episode], with_log_probs: bool
) -> None:
    going = [each for each in episodes if not each.is_over]
    if not going:
        return
    limits = [sampling.max_new_tokens - len(each.tokens) for each in going]
    prompts = [each.order.tokens + each.tokens for each in going]
    seeds = [each.next_seed for each in going]
    # In training all of a prompt fits. An evaluation with a shorter context cuts it, and warns.
    rows = model.go_on(prompts, sampling, seeds, limits=limits, with_log_probs=with_log_probs)
    for episode, row in zip(going, rows, strict=True):
        turn = completion_of(row, with_log_probs)
        if row.end_token is not None and row.end_token in sampling.end_tokens:
            turn = turn._replace(text=turn.text + model.tokenizer.specials[row.end_token])
        episode.add_turn(turn)


@dataclass
class _Host:
    """Holds an environment for each of a data rank's episodes, in their order."""

    config: EnvironmentConfig
    model: TextModel
    most_tokens: int
    environments: list[Environment] = field(default_factory=list)

    def open(self, kind: type[Environment], episodes: Sequence[_Episode]) -> None:
        def build(task: Mapping[str, Any]) -> Environment:
            # Each gets copies, since it may change what it would share with the others.
            options = deepcopy(self.config.options)
            return kind(deepcopy(task["prompt"]), deepcopy(task["record"]), **options)

        calls = [partial(build, episode.task) for episode in episodes]
        outcomes = call_all(calls, self.config, stops_at_failure=True)
        self.environments = [each for each in outcomes if isinstance(each, Environment)]
        for episode, outcome in zip(episodes, outcomes, strict=True):
            if isinstance(outcome, Failure):
                raise UserError(
                    f"The environment {self.config.name} {outcome.description} when it was built "
                    f"for {episode.task['place']}. Mend it, and run the command again."
                )
        if any(set(each.stop) != set(kind.stop) for each in self.environments):
            raise UserError(
                f"The environment {self.config.name} sets `stop` when it is built. Turns are "
                "sampled together, and all end at the same strings. Set `stop` on the class."
            )

    def answer(self, episodes: Sequence[_Episode]) -> None:
        going = [number for number, each in enumerate(episodes) if not each.is_over]
        calls = [partial(self.environments[n].step, episodes[n].own_turns[-1]) for n in going]
        for number, result in zip(going, call_all(calls, self.config), strict=True):
            self._take_result(episodes[number], result)

    def finish(self, episodes: Sequence[_Episode]) -> list[Completion]:
        pairs = zip(self.environments, episodes, strict=True)
        calls = [partial(environment.reward, episode.text) for environment, episode in pairs]
        rewards = call_all(calls, self.config)
        return [each.completion(reward) for each, reward in zip(episodes, rewards, strict=True)]

    def close(self) -> None:
        for outcome in call_all([each.close for each in self.environments], self.config):
            if isinstance(outcome, Failure):
                logger.warning("Closing the environment %s", outcome.description.rstrip(","))

    def _take_result(self, episode: _Episode, result: Any) -> None:
        if result is None:
            episode.is_over = episode.has_ended = True
            return
        if isinstance(result, Failure):
            if self.config.name not in _reported_environments():
                _reported_environments().add(self.config.name)
                logger.warning(
                    "The environment %s %s for %s. The model gets the error as its result, and "
                    "tool_errors counts this one and later ones.",
                    *(self.config.name, result.description, episode.task["place"]),
                )
            episode.tool_errors += 1
            result = result.error
        has_terminator = episode.tokens[-1] in self.model.tokenizer.end_ids
        tokens, messages = self._encode(episode, result, has_terminator)
        leaves_no_room = len(episode.tokens) + len(tokens) >= self.most_tokens
        if leaves_no_room or len(episode.own_turns) == self.config.max_turns:
            episode.is_over = True
            episode.has_ended = has_terminator
        else:
            episode.add_result(tokens, messages)

    def _encode(
        self, episode: _Episode, result: Any, has_terminator: bool
    ) -> tuple[list[int], list[Message]]:
        """Either way, text that spells a special token stays text."""
        is_text = isinstance(result, str)
        messages = [{"role": "tool", "content": result}] if is_text else result
        is_list = isinstance(messages, list | tuple) and len(messages) > 0
        if not (is_list and all(is_message(m) and m.get("content") is not None for m in messages)):
            raise UserError(
                f"The environment {self.config.name} returned {result!r:.200} from `step` for "
                f"{episode.task['place']}. It must return text, a list of messages or None."
            )
        # A program's output may have lone surrogates, which no tokenizer takes.
        messages = [
            {**each, "content": each["content"].encode(errors="replace").decode()}
            for each in messages
        ]
        tokenizer = self.model.tokenizer
        is_chat = not isinstance(episode.task["prompt"], str)
        if is_text and not (is_chat and has_terminator):
            return tokenizer.encode(messages[0]["content"]), messages
        thinking = self.model.reading.get("enable_thinking")
        # The record's tools and variables choose the template and its wording, as for the prompt.
        chat = shapes.prompt(episode.task["record"], as_chat=True)
        tools, variables = (chat.tools, chat.variables) if isinstance(chat, Chat) else (None, None)
        tokens = tokens_between_turns(
            tokenizer, messages, thinking, has_terminator, tools, variables
        )
        return tokens, messages


@cache
def _reported_environments() -> set[str | None]:
    """Those whose first error this process has logged."""
    return set()
