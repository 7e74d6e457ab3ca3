"""The data of pretraining: documents, packed into rows."""

import logging

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import FEATURES
from bytelatent.data.lanes import Mixture
from bytelatent.data.loader import PackedText
from bytelatent.data.repetition import warn_of_repeated_text
from bytelatent.data.sources import Source
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.validation import TextValidation, Validation
from bytelatent.parallel.world import World
from bytelatent.pretrained.base import Pretrained
from bytelatent.run.feature import Feature, SourceMaker
from bytelatent.run.preflight import Preflight

logger = logging.getLogger(__name__)


@FEATURES.register("pretraining")
class Pretraining(Feature):
    def validations(self, run: Preflight) -> list[Validation]:
        return [TextValidation(source) for source in run.corpus.held_out]

    def validations_of_stored(
        self, stored: Pretrained, run: RunConfig, source: Source, config: EvalConfig
    ) -> list[Validation]:
        return [TextValidation(source)]

    def check_validation(self, run: Preflight) -> None:
        for source in run.corpus.held_out:
            source.open_validation(run.manifest.model.vocab_size or 0)

    def open_source(self, run: Preflight, world: World) -> SourceMaker:
        with world.together():
            source = _open_text(run, world)
        return lambda model, executor: source


def _open_text(run: Preflight, world: World) -> PackedText:
    config, corpus, model = run.config, run.corpus, run.manifest.model
    reads_marks = model.network.reads_bytes
    documents = corpus.training(model.vocab_size, world.rank, world.size, reads_marks)
    rows = config.data.rows_per_update
    for name, of_source in documents.items():
        if len(of_source) < rows:
            logger.warning(
                "The source %s has %d document(s) for %d rows, so rows of a batch repeat each "
                "other. data.text_unit=paragraph splits a text file.",
                *(name, len(of_source), rows),
            )
    mixture = Mixture(config.data, documents, corpus.tokenizer, config.seed)
    if world.is_main:
        warn_of_repeated_text(mixture, config.steps)
    saved = run.resumes.data_state() if run.resumes else None
    has_marks = reads_marks and bool(corpus.marker)
    return PackedText(mixture, world.data_rank, world.layout.data, saved, has_marks)
