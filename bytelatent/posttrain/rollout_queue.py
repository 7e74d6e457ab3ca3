"""The batches of prompts that have been handed to the sampler, and not yet trained on."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

from bytelatent.core.seeds import derive_seed
from bytelatent.data.examples.loader import Cursor
from bytelatent.data.examples.plan import Plan
from bytelatent.objectives.online_config import Online
from bytelatent.posttrain.rewards import Question
from bytelatent.posttrain.sampling import Completion, Fulfilled, Order, Promise, Sampler

logger = logging.getLogger(__name__)


def question_in(plan: Plan, row: int, as_chat: bool) -> Question:
    [(source, number)] = plan.keys_of(row)
    store = plan.sources[source].store
    return Question.of(store[number].cells["token"].tolist(), store.note(number), as_chat)


@dataclass
class Lot:
    """The prompts of one rollout."""

    questions: dict[int, Question]
    """By the number of their row in the whole run."""
    promise: Promise | None = None
    """None until they have been handed to the sampler."""
    age: int = 0
    """The updates that the policy has had since then."""


@dataclass
class RolloutQueue:
    """Keeps `ahead` lots with the sampler beyond the one that is trained on.

    Which weights sample which lot follows from counting alone, and never from which job was
    faster. So a stale run repeats as any other does.
    """

    config: Online
    cursor: Cursor
    prompts_in_a_lot: int
    prompts_as_chat: bool
    seed: int
    ahead: int = 0
    _lots: deque[Lot] = field(default_factory=deque)
    _taken: list[Lot] = field(default_factory=list)
    """By the rollout that is in the making."""

    def take(self, sampler: Sampler) -> tuple[Lot, list[Completion]]:
        """Collective. The oldest lot, with the completions of each of its prompts in turn."""
        while len(self._lots) <= self.ahead:
            rows = self.cursor.take(self.prompts_in_a_lot)
            plan, as_chat = self.cursor.plan, self.prompts_as_chat
            self._lots.append(Lot({row: question_in(plan, row, as_chat) for row in rows}))
        due = [lot for lot in islice(self._lots, self.ahead + 1) if lot.promise is None]
        if lost := sum(lot.age > 0 for lot in due):
            logger.warning(
                "%d rollout(s) that were under way are sampled anew, by newer weights.", lost
            )
        for lot in due:
            lot.promise = sampler.start(self._orders(lot))
            lot.age = 0
        oldest = self._lots[0]
        assert oldest.promise is not None
        completions = oldest.promise.result()
        self._taken.append(self._lots.popleft())
        return oldest, completions

    @contextmanager
    def taking_back_on_error(self) -> Iterator[None]:
        """So that a step which is interrupted, and then tried again, has the same lots."""
        try:
            yield
        except BaseException:
            self._lots.extendleft(reversed(self._taken))
            self._drop_failed()
            raise
        finally:
            self._taken.clear()

    def drop_unfinished(self) -> None:
        """For a sampler that closes, and will never deliver those. Their prompts stay."""
        for lot in self._lots:
            if lot.promise and lot.promise.completions is None:
                lot.promise = None

    def note_update(self) -> None:
        for lot in self._lots:
            lot.age += 1

    def state(self) -> list[dict[str, Any]]:
        """Collective. It waits for completions, since a checkpoint lacks their older weights."""
        return [
            {
                "questions": [[row, asdict(each)] for row, each in lot.questions.items()],
                "completions": lot.promise.result_for_checkpoint() if lot.promise else None,
                "age": lot.age,
                "settings": self._settings,
            }
            for lot in self._lots
        ]

    def restore(self, saved: Sequence[Mapping[str, Any]]) -> None:
        for each in saved:
            questions = {row: Question(**fields) for row, fields in each["questions"]}
            if len(questions) != self.prompts_in_a_lot:
                logger.warning("The batch has changed, so a rollout sampled ahead is dropped.")
                continue
            lot = Lot(questions, age=each["age"])
            if each["completions"] is not None and each["settings"] == self._settings:
                lot.promise = Fulfilled([Completion(*fields) for fields in each["completions"]])
            self._lots.append(lot)
        self._drop_failed()

    def _drop_failed(self) -> None:
        """A failure of an environment's reward stays with its completion, and would end the run
        at every try, even after its cause has gone."""
        if self.config.reward.on_error != "stop":
            return
        for lot in self._lots:
            completions = (lot.promise and lot.promise.completions) or []
            if any(each.episode and each.episode["reward_failure"] for each in completions):
                lot.promise = None

    @property
    def _settings(self) -> list[Any]:
        """Completions that were sampled under others do not fit the run any more."""
        config, rollout = self.config, self.config.rollout
        of_sampling = [rollout.max_new_tokens, rollout.temperature, config.environment.name]
        return [config.completions_per_prompt, self.ahead, *of_sampling]

    def _orders(self, lot: Lot) -> list[Order]:
        each = self.config.completions_per_prompt
        orders = []
        for row, question in lot.questions.items():
            task = question.task if self.config.environment.name else None
            for number in range(row * each, (row + 1) * each):
                seed = derive_seed(self.seed, "rollout", number)
                orders.append(Order(question.tokens, seed, task))
        return orders
