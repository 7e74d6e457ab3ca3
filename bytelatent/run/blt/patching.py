"""Gives a BLT run, or a preparation, its entropy model and its threshold."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from bytelatent.config.layouts import changed
from bytelatent.core.batch import Batch
from bytelatent.core.errors import UserError
from bytelatent.data.examples.loader import to_batch
from bytelatent.data.lanes import Mixture
from bytelatent.data.loader import PackedText
from bytelatent.generation.config import GeneratorConfig
from bytelatent.models.blt.config import PatcherConfig
from bytelatent.models.blt.patcher import Patcher
from bytelatent.parallel.world import World
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.loading import load_decoder
from bytelatent.pretrained.locate import from_checkpoint, locate
from bytelatent.run.blt.entropy_models import PREFIX, entropy_model_in, locate_entropy_model
from bytelatent.run.blt.entropy_run import entropy_run_of
from bytelatent.run.preflight import Preflight

logger = logging.getLogger(__name__)

_DEPTHS = 16


def load_patcher(config: PatcherConfig, entropy: Pretrained | None) -> Patcher:
    whole = GeneratorConfig(dtype="fp32")
    return Patcher(config, load_decoder(entropy, whole, World.alone()) if entropy else None)


def with_patcher(run: Preflight, world: World) -> Preflight:
    """Collective. Any entropy model that the run had to train is finished by now."""
    blt = run.manifest.model.blt
    assert blt is not None
    patcher, prepared = Patcher(blt.patcher, None), run.corpus.marker
    with world.together():
        entropy = _entropy_model(run) if blt.patcher.needs_entropies else None
        if entropy and (prepared or blt.patcher.threshold is None):
            patcher = load_patcher(blt.patcher, entropy)
        if prepared and prepared["entropy_model"] != patcher.describe()["entropy_model"]:
            raise UserError(
                "The sources were patched with another entropy model than this run's. Prepare "
                "them again with this one, or set patching.entropy_model to theirs."
            )
        if entropy and blt.patcher.threshold is None:
            rows = (patcher.of_row(*row) for row in _first_rows(run))
            patcher = patcher.calibrated(list(rows))
            logger.info("The patcher's threshold is %.4f nats.", patcher.config.threshold)
    model = changed(run.manifest.model, {"blt.patcher": world.gather(patcher.config)[0]})
    is_inherited = run.resumes or run.config.init_from
    parts = {PREFIX.removesuffix("."): entropy} if entropy and not is_inherited else {}
    return replace(run.with_manifest(model=model), pretrained_parts=parts)


def _entropy_model(run: Preflight) -> Pretrained:
    config = run.config
    if run.resumes or config.init_from:
        stored = from_checkpoint(run.resumes) if run.resumes else locate(str(config.init_from))
        return entropy_model_in(stored)
    own = entropy_run_of(run)
    return locate_entropy_model(own.dump_dir if own else str(config.patching.entropy_model))


def _first_rows(run: Preflight) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Tokens and segments, without padding, and the same whatever the run's batch."""
    for batch in _first_batches(run, run.config.patching.calibration_rows):
        real = slice(None if batch.lengths is None else int(batch.lengths[0]))
        segments = batch.segment_ids
        yield batch.tokens[:, real], None if segments is None else segments[:, real]


def _first_batches(run: Preflight, rows: int) -> list[Batch]:
    data = run.config.data
    if plan := run.plan:
        return [to_batch({n: plan.examples_of(n)}, data.seq_len) for n in range(rows)]
    own = {"global_batch_size": rows, "batch_size": 1, "ramp_up": None, "load_async": False}
    data = changed(data, own)
    mixture = Mixture(data, run.corpus.training(), run.corpus.tokenizer, run.config.seed)
    # Not each lane's first row, or short rows would all be the openings of documents.
    source = PackedText(mixture)
    return [row for depth in range(_DEPTHS) for row in source.next_update()[depth::_DEPTHS]]
