"""Describes a PEFT adapter's folder: its base, with what the adapter changes."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from bytelatent.core.errors import UserError
from bytelatent.data.config import TokenizerConfig
from bytelatent.data.tokenizers import (
    HF_FILES,
    MODEL_FILE,
    TEMPLATE_FILE,
    HuggingFaceTokenizer,
    Tokenizer,
)
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.hf.files import PEFT_SETTINGS, PEFT_WEIGHTS, unreadable_weights
from bytelatent.pretrained.hf.peft_settings import PeftSettings

if TYPE_CHECKING:
    from bytelatent.pretrained.adapters import Adapters

logger = logging.getLogger(__name__)

_VOCABULARIES = ("tokenizer.json", MODEL_FILE)


def from_peft(
    folder: Path, origin: str, locate_base: Callable[[str, str | None], Pretrained]
) -> Pretrained:
    """`locate_base` takes a name and a revision."""
    settings = PeftSettings.read(folder / PEFT_SETTINGS)
    name = settings.base_model_name_or_path
    if not name or Path(name).resolve() == folder.resolve():
        raise UserError(f"{folder / PEFT_SETTINGS} names no model in base_model_name_or_path.")
    try:
        base = locate_base(name, settings.revision)
    except UserError as error:
        raise UserError(
            f"{origin} is an adapter of {name}, as base_model_name_or_path in its "
            f"{PEFT_SETTINGS} says: {error}"
        ) from None
    weights, template, model = folder / PEFT_WEIGHTS, folder / TEMPLATE_FILE, base.model
    if settings.task_type == "SEQ_CLS":
        model = model.model_copy(update={"heads": "value"})

    def open_adapters() -> "Adapters":
        from bytelatent.pretrained.peft_reading import read_peft

        return read_peft(settings, weights, model, base)

    # Only such tensors can change the architecture, and reading them takes torch.
    changes_vocabulary = any(re.search("embed|wte|lm_head", n) for n in _tensor_names(weights))
    stored = replace(
        base,
        origin=origin,
        model=open_adapters().model if changes_vocabulary else model,
        open_weights=lambda: open_adapters().merged(),
        manifest=None,
        files=lambda: [folder / PEFT_SETTINGS, weights, *base.files()],
        chat_template=template.read_bytes() if template.is_file() else base.chat_template,
        open_adapters=open_adapters,
        open_draft_layers=None,  # The base's would come with the base's weights.
    )
    return _with_own_tokenizer(stored, folder, base)


def _tensor_names(weights: Path) -> list[str]:
    if not weights.is_file():
        raise UserError(f"{weights.parent} has no {PEFT_WEIGHTS}. Save the adapter as safetensors.")
    try:
        with safe_open(weights, "numpy") as file:
            names = list(file.keys())
    except (SafetensorError, OSError) as error:
        raise unreadable_weights(weights, error) from None
    if not names:
        raise UserError(f"{weights} holds no tensors. Save it again, with any shards gathered.")
    return names


def _with_own_tokenizer(stored: Pretrained, folder: Path, base: Pretrained) -> Pretrained:
    """Trainers save the tokenizer beside the adapter, with its new tokens, EOS and template."""
    names = [name for name in (*HF_FILES, MODEL_FILE) if (folder / name).is_file()]
    config = base.tokenizer_config
    # An adapter of one of our runs has a copy of that run's tokenizer, which keeps its kind.
    if set(names) & set(_VOCABULARIES) and (base.manifest is None or not config):
        config = TokenizerConfig(name="hf", path=str(folder))
    if not (names and config):
        return stored

    def open_tokenizer() -> Tokenizer:
        own = {name: (folder / name).read_bytes() for name in names}
        if config.name != "hf":
            template = {name: own[name] for name in own.keys() & {TEMPLATE_FILE}}
            return type(base.tokenizer)(base.tokenizer.files | template)
        tokenizer = _over_the_bases(own, base, folder)
        if base.tokenizer_config and tokenizer.ids_in_use > (stored.model.vocab_size or 0):
            logger.warning(
                "The tokenizer in %s has %d tokens and the model only %d, so the base's is used.",
                *(folder, tokenizer.ids_in_use, stored.model.vocab_size),
            )
            return base.tokenizer
        return tokenizer

    return replace(stored, tokenizer_config=config, open_tokenizer=open_tokenizer)


def _over_the_bases(own: dict[str, bytes], base: Pretrained, folder: Path) -> Tokenizer:
    """The base supplies what the adapter's files leave out, such as its other end tokens."""
    is_hf = base.tokenizer_config is not None and base.tokenizer_config.name == "hf"
    inherited = dict(base.tokenizer.files) if is_hf else {}
    inherited.pop(TEMPLATE_FILE, None)
    if MODEL_FILE in own and own[MODEL_FILE] != inherited.get(MODEL_FILE):
        inherited.pop("tokenizer.json", None)
    try:
        tokenizer = HuggingFaceTokenizer(inherited | own)
    except Exception as error:  # the libraries raise anything, down to a bare Exception
        cause = str(error).partition("\n")[0][:200]
        raise UserError(
            f"Cannot read the tokenizer in {folder}: {cause}. "
            "Save it again, or delete its files to use the base's."
        ) from None
    has_template = TEMPLATE_FILE in own or (
        "tokenizer_config.json" in own and tokenizer.chat_template
    )
    if is_hf and not has_template and (template := base.tokenizer.chat_template):
        return HuggingFaceTokenizer(tokenizer.files | {TEMPLATE_FILE: template.encode()})
    return tokenizer
