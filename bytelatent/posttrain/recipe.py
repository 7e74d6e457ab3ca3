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
from bytelatent.objectives.config import ObjectiveConfig, OrmConfig, PrmConfig
from bytelatent.objectives.online_config import Online


@dataclass(frozen=True)
class Recipe:
    objective: ObjectiveConfig
    data: DataConfig
    tokenizer: Tokenizer
    seed: int
    appended_tokens: int = 0
    """That the network adds to each row."""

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
        objective = self.objective
        encoder = Encoder(objective.reads, self.tokenizer, self.data, self.data.seq_len)
        if isinstance(objective, PrmConfig):
            reward_ids(self.tokenizer, objective.reward_tokens)
            right_mark = objective.reward_tokens[0]
            return replace(encoder, placeholder=objective.placeholder, right_mark=right_mark)
        if isinstance(objective, OrmConfig):
            return replace(encoder, reward_token=objective.reward_token or "last")
        if objective.reads != "prompts":
            return replace(encoder, canvas_length=self.appended_tokens)
        if not isinstance(objective, Online):  # It samples replies, and has no reward.
            return replace(encoder, longest=self.data.seq_len - (objective.most_scored_tokens or 0))
        longest = self.data.seq_len - objective.rollout.max_new_tokens
        if longest < 1:
            raise UserError(
                "objective.rollout.max_new_tokens leaves a prompt no room in data.seq_len. "
                "Lower the first, or raise the second."
            )
        return replace(
            encoder,
            longest=longest,
            needs_number=objective.verifies,
            has_reward_function=objective.has_own_rewards,
        )
