"""Distillation on the emulated GPU: a teacher of the real one's shape, and the longest samples."""

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import STAND_INS
from bytelatent.objectives.distillation_config import UNTRAINED
from bytelatent.posttrain.annotated import AnnotatedSource
from bytelatent.posttrain.student_samples import StudentSamples
from bytelatent.run.distillation.resolving import section_of
from bytelatent.run.posttrain.stand_ins import full_length_sampler
from bytelatent.run.stand_in import StandIn, words
from bytelatent.system.files import Row
from bytelatent.train.loop import Loop

# Tokens of a row that are left for the chat template.
_TEMPLATE_ROOM = 32


@STAND_INS.register("distillation")
class UntrainedTeacher(StandIn):
    def record(self, config: RunConfig) -> Row | None:
        objective = section_of(config)
        if not objective.on_policy:
            return None
        room = config.data.seq_len - objective.rollout.max_new_tokens - _TEMPLATE_ROOM
        return {"question": words(max(1, room)), "answer": words(objective.rollout.max_new_tokens)}

    def changes(self, config: RunConfig) -> dict[str, object]:
        objective = section_of(config)
        changes: dict[str, object] = {
            "objective.teacher": UNTRAINED + (objective.stored_teacher or "")
        }
        if objective.on_policy:  # The few updates that are counted must be alike, so all sample.
            changes |= {"objective.on_policy": 1.0, "objective.label_weight": 0.0}
        return changes

    def after_building(self, loop: Loop, vocab_size: int) -> None:
        assert isinstance(loop.source, AnnotatedSource)
        if isinstance(samples := loop.source.source, StudentSamples):
            length = samples.config.rollout.max_new_tokens
            samples.sample = full_length_sampler(samples.sample, length, vocab_size)
