"""What distillation settles without torch: which weights teach, and whether they can."""

import logging
from dataclasses import replace

from bytelatent.checkpoint.store import Manifest, Origin
from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import RESOLVERS
from bytelatent.core.errors import UserError
from bytelatent.core.seeds import derive_seed
from bytelatent.data.tokenizer_match import find_mismatch
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.models.config import ModelConfig
from bytelatent.models.mtp.config import MtpConfig
from bytelatent.objectives.distillation_config import DistillConfig
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.locate import find_origin, locate, origin_of
from bytelatent.run.distillation.layouts import check_teacher_is_held, check_teacher_splits
from bytelatent.run.preflight import Preflight

logger = logging.getLogger(__name__)


def section_of(config: RunConfig) -> DistillConfig:
    assert isinstance(config.objective, DistillConfig)
    return config.objective


def required_teacher(objective: DistillConfig) -> str:
    if objective.teacher is None:
        raise UserError("Distillation needs a teacher. Set objective.teacher to a model's path.")
    return objective.teacher


@RESOLVERS.register("distillation")
def with_teacher(run: Preflight) -> Preflight:
    config, objective = run.config, section_of(run.config)
    path = required_teacher(objective)
    if objective.on_policy:
        _check_room_for_samples(objective, config, run.manifest.model)
    run = run.with_manifest(teacher=_origin(run, objective))

    teacher = teacher_of(run.manifest, objective)
    _check_predicts_tokens(teacher.model, path)
    if not objective.has_untrained_teacher:
        _check_tokenizer(teacher, run.corpus.tokenizer, path)
    _check_context(teacher.model, config.data.seq_len, path)
    check_teacher_splits(teacher.model, config)
    if config.eval.validates and objective.reads != "text":
        evaluators = config.async_eval_gpus or run.layout.ranks
        check_teacher_is_held(teacher.model, config.eval.generator, evaluators)
    return run


def teacher_of(manifest: Manifest, objective: DistillConfig) -> Pretrained:
    """The weights that the run began with, even if a teacher's own run has moved on since."""
    assert manifest.teacher is not None
    shape = manifest.model
    if objective.has_untrained_teacher:
        shape = teacher_shape(objective, manifest.model)
    stored = find_origin(manifest.teacher, shape, objective.teacher, "objective.teacher")
    # The kernel that its own training asked for may not run on this device.
    model = stored.model.model_copy(update={"attn_impl": "auto", "mtp": MtpConfig()})
    return replace(stored, model=model)


def teacher_shape(objective: DistillConfig, student: ModelConfig) -> ModelConfig:
    """It needs no weights."""
    try:
        model = locate(path).model if (path := objective.stored_teacher) else student
    except UserError as error:
        raise UserError(f"objective.teacher: {error}") from None
    return model.model_copy(update={"mtp": MtpConfig()})


def _origin(run: Preflight, objective: DistillConfig) -> Origin:
    """A checkpoint's teacher has been followed to wherever the config now says that it is."""
    if run.saved and (saved := run.saved.teacher):
        before = run.saved.config["objective"]["teacher"]
        is_untrained = saved.path is None or objective.has_untrained_teacher
        if is_untrained and before != objective.teacher:
            raise UserError(
                f"{run.config.dump_dir} holds a run that began with objective.teacher={before}. "
                "Set that again, or give this run a new name (or dump_dir)."
            )
        return saved
    if objective.has_untrained_teacher:
        return origin_of(None, derive_seed(run.config.seed, "teacher"))
    try:
        return origin_of(objective.teacher, run.config.seed)
    except UserError as error:
        raise UserError(f"objective.teacher: {error}") from None


def _check_predicts_tokens(teacher: ModelConfig, path: str) -> None:
    if teacher.heads == "value" or not teacher.network.gives_likelihoods:
        kind = "A reward model" if teacher.heads == "value" else teacher.network.title
        raise UserError(
            f"objective.teacher={path}: {kind} gives no distribution of the next token. "
            "Name a causal language model."
        )


def _check_tokenizer(teacher: Pretrained, tokenizer: Tokenizer, path: str) -> None:
    mismatch = None
    if teacher.tokenizer_config is not None:
        mismatch = find_mismatch(tokenizer, teacher.tokenizer)
    elif (size := teacher.model.vocab_size or 0) < tokenizer.ids_in_use:
        mismatch = f"it has {size} tokens, and the student's has {tokenizer.ids_in_use}"
    else:
        logger.warning("The teacher %s has no tokenizer, and is taken to share ours.", path)
    if mismatch:
        raise UserError(
            f"objective.teacher={path} has another tokenizer than the student: {mismatch}. "
            "Distillation compares the two models token by token. Choose a teacher with the "
            "student's tokenizer, or give a new student the teacher's in data.tokenizer."
        )


def _check_context(teacher: ModelConfig, seq_len: int, path: str) -> None:
    if seq_len <= teacher.context_length or not teacher.attention_layers:
        return
    if teacher.positions == "learned":
        raise UserError(
            f"objective.teacher={path} has learned {teacher.context_length} positions. "
            "Lower data.seq_len to that."
        )
    logger.warning(
        "The teacher was made for %d tokens, and data.seq_len is %d. It teaches worse past them.",
        *(teacher.context_length, seq_len),
    )


def _check_room_for_samples(
    objective: DistillConfig, config: RunConfig, student: ModelConfig
) -> None:
    if objective.rollout.max_new_tokens >= config.data.seq_len:
        raise UserError(
            "objective.rollout.max_new_tokens leaves a prompt no room in data.seq_len. "
            "Lower the first, or raise the second."
        )
    if student.context_length < config.data.seq_len:
        raise UserError("Rollouts need all of data.seq_len. Lower it to model.max_seqlen.")
