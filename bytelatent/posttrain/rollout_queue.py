"""The batches of prompts that have been handed to the sampler, and not yet trained on."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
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

    def take(self, sampler: Sampler) -> tuple[Lot, list[Completion]]:
        """Collective. The oldest lot, with the completions of each of its prompts in turn."""
        while len(self._lots) <= self.ahead:
            rows = self.cursor.take(self.prompts_in_a_lot)
            plan, as_chat = self.cursor.plan, self.prompts_as_chat
            self._lots.append(Lot({row: question_in(plan, row, as_chat) for row in rows}))
        for lot in self._lots:
            if lot.promise is None:
                lot.promise = sampler.start(self._orders(lot))
                lot.age = 0
        oldest = self._lots[0]
        assert oldest.promise is not None
        completions = oldest.promise.result()
        return self._lots.popleft(), completions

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
        if lost := sum(lot.promise is None for lot in self._lots):
            logger.warning(
                "%d rollout(s) that were under way are sampled anew, by newer weights.", lost
            )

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
