"""Gives completions all of their rewards, and adds those up."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from bytelatent.core.errors import UserError
from bytelatent.generation.text_model import TextModel
from bytelatent.objectives.online_config import PENALTIES, Online
from bytelatent.parallel.world import World
from bytelatent.posttrain.calling import UNFINISHED, call_all
from bytelatent.posttrain.environment import gives_reward
from bytelatent.posttrain.judging import outcome_rewards
from bytelatent.posttrain.rewards import Question, Reward, fault_of
from bytelatent.posttrain.sampling import Completion, shared_out

logger = logging.getLogger(__name__)

Case = tuple[Question, Completion]


class Opinion(NamedTuple):
    """Of one reward on one completion."""

    value: float | None
    failure: str | None = None


class Verdict(NamedTuple):
    total: float | None
    """The weighted sum. None if all of the rewards have abstained."""
    rewards: Mapping[str, float | None]
    failed: Sequence[str] = ()
    """The rewards that abstained by failing."""
    merit: float | None = None
    """The total without the penalties for length."""


@dataclass(frozen=True)
class Judge:
    config: Online
    functions: Sequence[Reward]
    world: World
    model: TextModel | None = None
    """A reward model, held as `world` says."""
    _reported: set[str] = field(default_factory=set)

    @cached_property
    def names(self) -> list[str]:
        """Of the run's rewards."""
        is_used = {
            "environment": gives_reward(self.config.environment),
            "missing_eos": self.config.reward.missing_eos_penalty > 0,
            "overlong": self.config.reward.overlong_share > 0,
            "model": self.model is not None,
        }
        return [each.name for each in self.functions] + [name for name in is_used if is_used[name]]

    def __call__(self, cases: Sequence[Case]) -> list[Verdict]:
        """Collective. Every rank gives all cases, and gets all verdicts or the same error."""
        world = self.world
        with world.together():
            mine = self._ask_functions(cases[world.rank :: world.size])
        shares = world.gather(mine)
        opinions = [shares[n % world.size][n // world.size] for n in range(len(cases))]
        for found, case in zip(opinions, cases, strict=True):
            found |= self._built_in_opinions(case)
        if self.model is not None:
            for found, value in zip(opinions, self._ask_model(self.model, cases), strict=True):
                found["model"] = Opinion(value)
        return [self._add_up(found) for found in opinions]

    def _ask_functions(self, cases: Sequence[Case]) -> list[dict[str, Opinion]]:
        config = self.config.reward
        calls = [
            function.call_for(question, completion.text, _turns_of(completion))
            for question, completion in cases
            for function in self.functions
        ]
        outcomes = iter(call_all(calls, config, stops_at_failure=config.on_error == "stop"))
        return [
            {each.name: self._opinion(each, next(outcomes), case) for each in self.functions}
            for case in cases
        ]

    def _opinion(self, function: Reward, outcome: Any, case: Case) -> Opinion:
        if outcome is UNFINISHED:  # The call that failed is among the others, and ends the run.
            return Opinion(None)
        if fault := fault_of(outcome, function.may_abstain):
            return self._failed(f"The reward function {function.title} {fault}", case)
        return Opinion(None if outcome is None else float(outcome))

    def _failed(self, what: str, case: Case) -> Opinion:
        question, completion = case
        failure = f"{what} for {question.place}, with the completion {completion.text[:200]!r}."
        if self.config.reward.on_error == "stop":
            raise UserError(
                f"{failure} A reward must return a finite number in time, and a registered one may "
                "return None. Mend it and run the command again, or set "
                "objective.reward.on_error=count."
            )
        return Opinion(None, failure)

    def _built_in_opinions(self, case: Case) -> dict[str, Opinion]:
        config, completion = self.config.reward, case[1]
        opinions = {}
        if "environment" in self.names and (episode := completion.episode):
            opinions["environment"] = Opinion(episode["reward"])
            if fault := episode["reward_failure"]:
                who = f"The reward of the environment {self.config.environment.name}"
                opinions["environment"] = self._failed(f"{who} {fault}", case)
        if "missing_eos" in self.names:
            penalty = 0.0 if completion.has_ended else -config.missing_eos_penalty
            opinions["missing_eos"] = Opinion(penalty)
        if "overlong" in self.names:
            limit = self.config.rollout.max_new_tokens
            penalty = overlong_penalty(len(completion.tokens), limit, config.overlong_share)
            opinions["overlong"] = Opinion(penalty)
        return opinions

    def _ask_model(self, model: TextModel, cases: Sequence[Case]) -> list[float]:
        def judge(some: Sequence[Case]) -> list[float]:
            return outcome_rewards(model, [q.prompt for q, _ in some], [c.text for _, c in some])

        return shared_out(cases, judge, model.decoder, self.world)

    def _add_up(self, opinions: Mapping[str, Opinion]) -> Verdict:
        failed = [name for name, opinion in opinions.items() if opinion.failure]
        for name in failed:
            if name not in self._reported:
                self._reported.add(name)
                logger.warning("%s failed/%s counts such calls.", opinions[name].failure, name)
        rewards = {name: opinions.get(name, Opinion(None)).value for name in self.names}
        weighted = {
            name: self.config.reward.weights.get(name, 1.0) * value
            for name, value in rewards.items()
            if value is not None
        }
        merits = [value for name, value in weighted.items() if name not in PENALTIES]
        total = sum(weighted.values()) if weighted else None
        return Verdict(total, rewards, failed, sum(merits) if merits else None)


def overlong_penalty(length: int, limit: int, share: float) -> float:
    """DAPO's soft overlong punishment (https://arxiv.org/abs/2503.14476), from 0 down to -1."""
    zone = share * limit
    return min(0.0, max(-1.0, (limit - zone - length) / zone))


def _turns_of(completion: Completion) -> list[dict[str, str]]:
    if completion.episode is None:
        return [{"role": "assistant", "content": completion.text}]
    return [dict(turn) for turn in completion.episode["turns"]]
