"""Estimates what the teacher, and a copy of the student that samples, add to a run."""

from dataclasses import replace

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import ESTIMATES
from bytelatent.planning.estimates import Estimate
from bytelatent.planning.setting import Setting, anatomy
from bytelatent.run.distillation.layouts import check_teacher_splits, teacher_pipeline
from bytelatent.run.distillation.resolving import required_teacher, section_of, teacher_shape
from bytelatent.run.posttrain.estimates import sampler_weights, sampling_workspace

_PASSES_IN_TRAINING = 3  # A backward pass costs two forward passes.


@ESTIMATES.register("distillation")
class TeacherEstimate(Estimate):
    def __init__(self, config: RunConfig) -> None:
        self.objective = section_of(config)
        required_teacher(self.objective)
        self.teacher = teacher_shape(self.objective, config.model)
        self.rollout = self.objective.rollout.as_rollout()
        check_teacher_splits(self.teacher, config)

    def other_flops(self, setting: Setting) -> float:
        return self._of_teacher(setting).anatomy.flops_per_token / _PASSES_IN_TRAINING

    def resident(self, setting: Setting, rank: int) -> float:
        """The teacher's shard, its predictions for one update, and the sampler's weights."""
        values = self._of_teacher(setting).shard_of(rank)
        if any(stage.is_last for stage in setting.stages_of(rank)):
            layout, student_size = setting.layout, setting.model.vocab_size or 0
            scored_in_update = (
                setting.scored_tokens * layout.context * setting.pipeline.microbatches
            )
            values += scored_in_update * self.teacher.dim
            if layout.ranks > 1 or student_size != self.teacher.vocab_size:  # Its head is copied.
                values += student_size * self.teacher.dim / layout.tensor
        sampler = sampler_weights(setting, self.rollout) if self.objective.on_policy else 0
        return values * setting.value_bytes + sampler

    def saved_by_pass(self, setting: Setting) -> float:
        """The labels' cross-entropy forms a second gradient of the head, in fp32."""
        table = setting.anatomy.vocabulary.on_each_of(setting.layout.tensor)
        return 4 * table if self.objective.label_weight else 0

    def between_updates(self, setting: Setting) -> float:
        """The teacher's pass: the weights that it has gathered, and one block's work."""
        of_teacher, layout = self._of_teacher(setting), setting.layout
        gathered = 0.0
        for rank in range(layout.pipeline) if layout.ranks > 1 else ():
            blocks, rest = of_teacher.parameters_of(rank)
            keeps_all = layout.shards == 1 or layout.pipeline > 1
            in_blocks = sum(blocks) if keeps_all else 3 * max(blocks, default=0)
            gathered = max(gathered, rest + in_blocks)
        widths = 4 * self.teacher.dim + 3 * self.teacher.active_width / layout.tensor
        teaching = (gathered + setting.tokens * widths) * setting.value_bytes
        if not self.objective.on_policy:
            return teaching
        return max(teaching, sampling_workspace(setting, self.rollout, completions_per_prompt=1))

    def _of_teacher(self, setting: Setting) -> Setting:
        return replace(
            setting,
            model=self.teacher,
            pipeline=teacher_pipeline(self.teacher, setting.distributed),
            anatomy=anatomy(self.teacher, setting.data.seq_len),
        )
