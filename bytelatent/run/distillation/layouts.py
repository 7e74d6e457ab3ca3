"""The teacher lies on the student's ranks, and every axis that splits the student splits it too."""

import math

from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.generation.config import GeneratorConfig
from bytelatent.models.config import ModelConfig
from bytelatent.models.split_checks import (
    check_expert_split,
    check_mixers_allow,
    check_mixers_divide,
    check_tensor_split,
)
from bytelatent.parallel.config import DistributedConfig, Schedule
from bytelatent.parallel.stages import V_SHAPED, Pipeline, plan_pipeline


def teacher_pipeline(teacher: ModelConfig, config: DistributedConfig) -> Pipeline:
    """Balanced stages of its own, whose last is on the rank that has the student's head.

    It has no backward pass to schedule, so a schedule says only which ranks hold which stages.
    """
    schedule: Schedule = "zero_bubble_v" if config.pp_schedule in V_SHAPED else "gpipe"
    own = DistributedConfig(pp_size=config.pp_size, pp_schedule=schedule)
    return plan_pipeline(own, teacher.n_layers, microbatches=1)


def check_teacher_splits(teacher: ModelConfig, config: RunConfig) -> None:
    """The student's own layout has been checked already."""
    try:
        _check_axes(teacher, config.model, config.distributed)
    except UserError as error:
        raise UserError(
            f"objective.teacher is split as the student is, and does not allow this layout: {error}"
        ) from None


def _check_axes(teacher: ModelConfig, student: ModelConfig, config: DistributedConfig) -> None:
    tensor, context = config.tp_size, config.cp_size
    check_tensor_split(teacher, tensor, "distributed.tp_size")
    check_mixers_allow(teacher, "pipeline", config.pp_size, "distributed.pp_size")
    check_mixers_allow(teacher, "context", context, "distributed.cp_size")
    check_mixers_divide(teacher, tensor * context, "distributed.tp_size x distributed.cp_size")
    if not teacher.network.has_pipeline_and_context_axes and config.pp_size * context > 1:
        raise UserError(
            f"{teacher.network.title} has neither distributed.pp_size nor distributed.cp_size."
        )
    if teacher.is_sparse:  # A dense one is sharded among the expert ranks by FSDP.
        check_expert_split(teacher, config.ep_size, config.ep_size, "distributed.ep_size")

    ulysses = config.ulysses_size or math.gcd(context, student.kv_heads // tensor)
    if context > 1 and (heads := teacher.n_heads // tensor) % ulysses:
        raise UserError(
            f"distributed.ulysses_size={ulysses} does not divide the {heads} heads that each "
            "tensor rank has. Set it to 1."
        )
    try:
        teacher_pipeline(teacher, config)
    except UserError as error:
        raise UserError(f"{error} Lower distributed.pp_size.") from None


def check_teacher_is_held(teacher: ModelConfig, generator: GeneratorConfig, ranks: int) -> None:
    """Validation holds it as `eval.generator` holds the student."""
    if not teacher.is_sparse:
        generator = generator.model_copy(update={"ep_size": 1})
    try:
        generator.check_layout(teacher, ranks, "eval.generator.")
    except UserError as error:
        raise UserError(f"Validation splits objective.teacher as the student: {error}") from None
