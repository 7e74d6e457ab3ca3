"""Post-training on the emulated GPU: made-up records, and rollouts of the fullest kind."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import STAND_INS
from bytelatent.core.byte_ids import FIRST_BYTE
from bytelatent.data.tokenizers import ByteTokenizer
from bytelatent.objectives.base_config import Referenced
from bytelatent.objectives.config import PrmConfig
from bytelatent.objectives.online_config import EnvironmentConfig, Online, RewardConfig
from bytelatent.posttrain.rewards import Question
from bytelatent.posttrain.rollouts import Rollouts
from bytelatent.posttrain.sampling import Completion, Order, Replica, Sampler
from bytelatent.posttrain.verdicts import Judge, Verdict
from bytelatent.run.stand_in import StandIn, words
from bytelatent.system.files import Row
from bytelatent.train.loop import Loop

# Tokens of a row that are left for the chat template and for the end of the text.
_TEMPLATE_ROOM = 32


@STAND_INS.register("posttrain")
class FullRows(StandIn):
    def record(self, config: RunConfig) -> Row:
        objective = config.objective
        room = max(8, config.data.seq_len - _TEMPLATE_ROOM)
        if isinstance(objective, Online):
            question = words(room - objective.rollout.max_new_tokens)
            return {"question": question, "answer": "#### 1"}

        question = words(room // 8)
        room -= len(question)
        if objective.reads in ("pairs", "outcomes"):
            # The two answers are branches of one row.
            answer = words(room // 2 - 4)
            return {"question": question, "chosen": f"A {answer}", "rejected": f"B {answer}"}
        if objective.reads == "steps":
            steps = [words(room // 2 - 4)] * 2
            return {"prompt": question, "completions": steps, "labels": [True, False]}
        return {"question": question, "answer": words(room)}

    def changes(self, config: RunConfig) -> dict[str, object]:
        changes: dict[str, object] = {"data.chat_template": "plain"}
        if isinstance(config.objective, Referenced):
            changes["objective.reference"] = None
        if isinstance(config.objective, Online):
            changes["objective.reward"] = RewardConfig(verifier=True)
            changes["objective.environment"] = EnvironmentConfig()
        if isinstance(config.objective, PrmConfig):
            changes["objective.placeholder"] = "|"
            changes["objective.reward_tokens"] = ("+", "-")
        return changes

    def after_building(self, loop: Loop, vocab_size: int) -> None:
        if isinstance(loop.source, Rollouts):
            _make_rollouts_typical(loop.source, vocab_size)

    def before_update(self, loop: Loop) -> None:
        if isinstance(loop.source, Rollouts):
            # A rollout may serve several updates. They would differ, so each gets one of its own.
            loop.source.samples = []


def _make_rollouts_typical(rollouts: Rollouts, vocab_size: int) -> None:
    """Every completion is as long as it may be, and neighbours get different rewards."""
    length = rollouts.config.rollout.max_new_tokens
    rollouts.sample = full_length_sampler(rollouts.sample, length, vocab_size)
    rollouts.judge = _AlternatingJudge(rollouts.config, [], rollouts.world)


def full_length_sampler(sampler: Sampler, length: int, vocab_size: int) -> Sampler:
    """It does the work of `sampler` for completions that never end by themselves."""
    replica = None
    if isinstance(sampler, Replica):
        model = replace(sampler.model, tokenizer=_EndlessTokenizer(vocab_size))
        replica = replace(sampler, model=model)
    return _FullLengthSampler(replica, length)


class _EndlessTokenizer(ByteTokenizer):
    """It lets sampling choose among all of the model's tokens, and none of them ends a text."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__({})
        self.vocab_size = vocab_size

    @property
    def end_ids(self) -> list[int]:
        return []

    def decode(self, tokens: Sequence[int]) -> str:
        return ""


@dataclass(frozen=True)
class _FullLengthSampler(Sampler):
    replica: Replica | None
    """None where a separate job samples. That job is never submitted."""
    length: int

    def __call__(self, orders: Sequence[Order]) -> list[Completion]:
        if self.replica is not None:
            # The absent ranks mirror this one, so all must have the largest share.
            missing = -len(orders) % self.replica.world.layout.data
            self.replica([*orders, *[orders[-1]] * missing])
        tokens = ([FIRST_BYTE + number % 2] * self.length for number in range(len(orders)))
        return [Completion(each, "", False, log_probs=[0.0] * self.length) for each in tokens]

    def close(self) -> None:
        """It holds nothing open."""


class _AlternatingJudge(Judge):
    def __call__(self, cases: Sequence[tuple[Question, Completion]]) -> list[Verdict]:
        rewards = (float(number % 2) for number in range(len(cases)))
        return [Verdict(reward, {"verifier": reward}) for reward in rewards]
