"""How a loaded model cuts a text into patches."""

import math
from collections.abc import Mapping
from typing import Any

from bytelatent.config.keys import validate
from bytelatent.core.errors import UserError
from bytelatent.generation.text_model import TextModel
from bytelatent.models.blt.config import PatcherConfig
from bytelatent.models.blt.model import ByteLatent
from bytelatent.models.blt.patcher import Patcher
from bytelatent.run.blt.patches import Patches


def patches_of(model: TextModel, text: str | bytes, changes: Mapping[str, Any]) -> Patches:
    """`model` is a BLT or an entropy model, and `changes` are to the keys of its patcher."""
    decoder = model.decoder
    if isinstance(decoder, ByteLatent):
        own = decoder.patcher
    elif model.tokenizer.reads_bytes and not decoder.in_lockstep:
        own = Patcher(PatcherConfig(), decoder)
    else:
        raise UserError("patches is for a BLT, or an entropy model that is not sharded.")
    recalibrated = {"threshold": None} if changes.keys() & {"rule", "patch_size"} else {}
    config = validate(PatcherConfig, own.config.model_dump() | recalibrated | dict(changes))
    if config.needs_entropies and own.model is None:
        raise UserError("This BLT has no entropy model. Use the rule space or static.")
    ids = model.encode_context(text)
    content = text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
    chosen = Patcher(config, own.model)
    sample = chosen.of_text(ids)
    if config.needs_entropies and config.threshold is None:
        chosen = chosen.calibrated([sample], tolerance=math.inf)
    return Patches.of(content, chosen.ends(sample).tolist(), sample.entropies, chosen.config)
