"""How distillation takes part in building a run."""

import logging
from collections.abc import Iterable

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import FEATURES
from bytelatent.core.errors import UserError
from bytelatent.core.precision import DTYPES
from bytelatent.core.protocols import BatchSource, Executor
from bytelatent.data.examples.loader import PlannedRows
from bytelatent.data.sources import Source
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.validation import Validation
from bytelatent.models.building import on_meta
from bytelatent.models.decoder import Decoder
from bytelatent.objectives.next_token import NextToken
from bytelatent.parallel.passes import parallelize
from bytelatent.parallel.world import World
from bytelatent.posttrain.annotated import AnnotatedSource
from bytelatent.posttrain.student_samples import SampleLog, StudentSamples
from bytelatent.posttrain.teacher import Teacher
from bytelatent.pretrained.base import Pretrained
from bytelatent.run.distillation.layouts import teacher_pipeline
from bytelatent.run.distillation.resolving import section_of, teacher_of
from bytelatent.run.distillation.validation import DivergenceValidation
from bytelatent.run.feature import Feature
from bytelatent.run.posttrain.resolving import recipe_of
from bytelatent.run.posttrain.samplers import build_sampler
from bytelatent.run.posttrain.stored_validation import holds_text
from bytelatent.run.preflight import Preflight
from bytelatent.train.executor import ForwardPass, PlainExecutor
from bytelatent.train.loop import Callback, Loop
from bytelatent.train.pipeline import PipelineExecutor

logger = logging.getLogger(__name__)


@FEATURES.register("distillation")
class Distilling(Feature):
    """Pretraining or post-training reads the data. This adds the teacher, and any samples."""

    def validations(self, run: Preflight) -> list[Validation]:
        config, objective = run.config, section_of(run.config)
        if objective.reads == "text":
            return []
        recipe = recipe_of(config, run.corpus.tokenizer)
        return [
            DivergenceValidation(source, recipe, objective, run.manifest, config.eval.generator)
            for source in run.corpus.held_out
        ]

    def validations_of_stored(
        self, stored: Pretrained, run: RunConfig, source: Source, config: EvalConfig
    ) -> list[Validation]:
        assert stored.manifest is not None
        objective = section_of(run)
        if objective.reads == "text" or holds_text(source):
            return []
        try:
            teacher_of(stored.manifest, objective)
        except UserError as error:
            logger.warning("No validation loss: %s", error)
            return []
        recipe = recipe_of(run, stored.tokenizer)
        return [DivergenceValidation(source, recipe, objective, stored.manifest, config.generator)]

    def extend_source(
        self, source: BatchSource, model: Decoder, run: Preflight, world: World
    ) -> BatchSource:
        objective = section_of(run.config)
        if objective.on_policy:
            assert isinstance(source, PlannedRows)
            sampler = build_sampler(run, objective.rollout.as_rollout(), model, world)
            tokenizer = run.corpus.tokenizer
            source = StudentSamples(objective, source, sampler, tokenizer, run.config.seed)
        return AnnotatedSource(source, build_teacher(run, model.vocab_size, world).teach)

    def callbacks(self, loop: Loop, run: Preflight) -> Iterable[Callback]:
        assert isinstance(loop.source, AnnotatedSource)
        if loop.world.is_main and isinstance(samples := loop.source.source, StudentSamples):
            yield SampleLog(samples, run.config.logging.freq, run.folder.rollouts)


def build_teacher(run: Preflight, student_size: int, world: World) -> Teacher:
    """Collective. In the student's layout, and in the precision that it computes in."""
    with world.together():
        stored = teacher_of(run.manifest, section_of(run.config))
        read_weights = stored.open_weights() if run.fills_weights else None
    # Its weights are gathered once in a pass, and nothing is kept for a backward pass.
    lean = {"reshard_after_forward": True, "offload_activations": False, "float8": None}
    distributed = run.config.distributed.model_copy(update=lean)
    dtype = DTYPES[distributed.precision_on(world.device.type)]

    model = on_meta(stored.model).requires_grad_(False)
    for parameter in model.parameters():  # Buffers stay in fp32.
        parameter.data = parameter.to(dtype)
    pipeline = teacher_pipeline(stored.model, distributed)
    stages = pipeline.stages_of(world.pipeline_rank).values()
    parallelize(model, distributed, world, stages, run.config.has_rows_of_any_length)
    with world.together():
        if read_weights:
            read_weights(model.state_dict())

    forward = ForwardPass(model, NextToken(), dtype, run.config.seed, world)
    executor: Executor = PlainExecutor(forward)
    if pipeline.ranks > 1:
        executor = PipelineExecutor(forward, pipeline, distributed)
    return Teacher(executor.score_on_device, model.vocab_size, student_size, world.is_distributed)
