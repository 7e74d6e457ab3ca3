"""The weights that a run starts from: its seed's, or another model's."""

from dataclasses import replace

from bytelatent.core.errors import UserError
from bytelatent.models.decoder import Decoder
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.locate import find_origin, locate, origin_of
from bytelatent.pretrained.new_tokens import with_new_tokens
from bytelatent.pretrained.starting import fill_from, load_adapters
from bytelatent.run.preflight import Preflight


def find_start(run: Preflight) -> Pretrained | None:
    """The weights that the run needs besides a checkpoint's, fetched and checked."""
    config, manifest = run.config, run.manifest
    if manifest.base:
        start = find_origin(manifest.base, manifest.model, config.init_from)
    elif run.resumes:
        return None
    elif config.init_from:
        start = locate(config.init_from).with_mtp(config.model.mtp.depth)
        if config.data.adds_tokens:
            start = _with_added_rows(start, run)
    else:
        start = find_origin(origin_of(None, config.seed), manifest.model)
    read = start.open_weights()
    return replace(start, open_weights=lambda: read)


def _with_added_rows(start: Pretrained, run: Preflight) -> Pretrained:
    assert run.manifest.model.vocab_size is not None
    if start.tokenizer_config is None:
        start = replace(start, tokenizer_config=run.config.data.tokenizer)
    return with_new_tokens(start, run.corpus.tokenizer, run.manifest.model.vocab_size)


def fill_start(model: Decoder, run: Preflight, start: Pretrained) -> None:
    """On a resume, only what checkpoints leave out."""
    lora = run.config.lora
    names = [name for name in model.state_dict() if not (run.resumes and lora.is_trained(name))]
    for submodule, part in run.pretrained_parts.items():
        part.open_weights()(model.get_submodule(submodule).state_dict())
        names = [name for name in names if not name.startswith(f"{submodule}.")]
    fill_from(model, names, start, run.config.seed, lora)
    if lora.load and not run.resumes:
        if (open_adapters := locate(lora.load).open_adapters) is None:
            raise UserError(
                f"lora.load={lora.load} has no adapters. For a whole model, use init_from."
            )
        load_adapters(model, open_adapters(), lora)
