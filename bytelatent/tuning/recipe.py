"""The parts of a post-training run that its config alone decides. They travel to evaluations."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bytelatent.core.errors import UserError
from bytelatent.data.config import DataConfig
from bytelatent.data.examples.encoding import Encoder, reward_ids
from bytelatent.data.examples.plan import Plan
from bytelatent.data.examples.store import Examples
from bytelatent.data.sources import Source
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.objectives.config import ObjectiveConfig, Online, PrmConfig


@dataclass(frozen=True)
class Recipe:
    objective: ObjectiveConfig
    data: DataConfig
    tokenizer: Tokenizer
    seed: int
    canvas_length: int = 0

    def plan(self, sources: Mapping[str, Source], held_out: bool = False) -> Plan:
        examples = {
            name: Examples.open(each, self._encoder, held_out) for name, each in sources.items()
        }
        data = self.data
        if held_out:
            in_order = {"shuffle": False, "packing": False, "sources": dict.fromkeys(sources, 1)}
            data = data.model_copy(update=in_order)
        return Plan(examples, data, self.seed)

    @property
    def _encoder(self) -> Encoder:
        objective, longest = self.objective, self.data.seq_len
        if isinstance(objective, PrmConfig):
            reward_ids(self.tokenizer, objective.reward_tokens)
            marks = objective.placeholder, objective.reward_tokens[0]
            return Encoder(objective.reads, self.tokenizer, self.data, longest, *marks)
        if isinstance(objective, Online):
            longest -= objective.rollout.max_new_tokens
        if longest < 1:
            raise UserError(
                "objective.rollout.max_new_tokens leaves a prompt no room in data.seq_len. "
                "Lower the first, or raise the second."
            )
        verifies = isinstance(objective, Online) and objective.reward.verifies
        encoder = Encoder(objective.reads, self.tokenizer, self.data, longest)
        return replace(encoder, needs_number=verifies, canvas_length=self.canvas_length)
