"""Tells what a path or hub name holds."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bytelatent.checkpoint import checksums
from bytelatent.checkpoint.store import Checkpoint, CheckpointStore, Origin
from bytelatent.core.errors import UserError
from bytelatent.core.schema import Weights
from bytelatent.data.config import TokenizerConfig
from bytelatent.data.tokenizers import (
    HF_FILES,
    MODEL_FILE,
    TEMPLATE_FILE,
    ByteTokenizer,
    download_tokenizer,
)
from bytelatent.models.config import ModelConfig
from bytelatent.models.lora.config import LoraConfig
from bytelatent.models.mtp.config import MtpConfig
from bytelatent.pretrained import lingua
from bytelatent.pretrained.base import Pretrained, Reader
from bytelatent.pretrained.hf.families import find_family
from bytelatent.pretrained.hf.files import PEFT_SETTINGS, PEFT_WEIGHTS, ModelFiles
from bytelatent.pretrained.hf.settings import fp8_block, read_settings, text_settings
from bytelatent.pretrained.peft_folder import from_peft
from bytelatent.pretrained.plugins import check_plugins_are_loaded
from bytelatent.system.files import read_json
from bytelatent.system.hub import download, is_hub_name
from bytelatent.system.ranks import is_main_process
from bytelatent.system.run_folder import RunFolder

if TYPE_CHECKING:
    from bytelatent.pretrained.adapters import Adapters


def locate(
    path: str | Path, tokenizer: TokenizerConfig | None = None, weights: Weights = "last"
) -> Pretrained:
    """`tokenizer` takes the place of the model's own."""
    found = _locate(str(path))
    if weights == "average":
        found = running_average_of(found)
    if tokenizer is None or tokenizer == found.tokenizer_config:
        return found
    return replace(found, tokenizer_config=tokenizer, open_tokenizer=None)


def _locate(path: str, revision: str | None = None) -> Pretrained:
    """As in transformers, a `revision` applies only to a hub name."""
    if is_hub_name(path):
        return _from_hub(path, revision)
    folder = Path(path).expanduser().absolute()
    if not folder.exists():
        advice = " To use the mean of several, export it first." * str(path).startswith("[")
        raise UserError(f"There is no model at {folder}. Check the path.{advice}")
    checkpoint = CheckpointStore(RunFolder(folder).checkpoints).newest() or Checkpoint(folder)
    if checkpoint.manifest_file.exists():
        return from_checkpoint(checkpoint)
    if (folder / "config.json").exists():
        return _from_hugging_face(ModelFiles(folder))
    if (folder / PEFT_SETTINGS).exists():
        return from_peft(folder, str(folder), _locate)
    if found := lingua.find(folder) or lingua.find(checkpoint.path):
        return found
    raise UserError(
        f"{folder} holds no model. Give a run folder that has a checkpoint, one checkpoint, "
        "a Hugging Face folder (with config.json), a PEFT adapter or a consolidated Lingua "
        "checkpoint."
    )


def _from_hub(name: str, revision: str | None) -> Pretrained:
    small_files = [*HF_FILES, MODEL_FILE]
    folder = download(name, small_files, revision) if revision else download_tokenizer(name)
    if not (folder / "config.json").exists():
        folder = download(name, [*small_files, PEFT_SETTINGS, PEFT_WEIGHTS], revision)
        return from_peft(folder, name, _locate)
    stored = _from_hugging_face(ModelFiles(folder, name))
    if revision and stored.tokenizer_config == TokenizerConfig(name="hf", path=name):
        return replace(stored, tokenizer_config=TokenizerConfig(name="hf", path=str(folder)))
    return stored


def origin_of(path: str | None, seed: int) -> Origin:
    """A run folder stands for its newest checkpoint of today."""
    if path is None:
        return Origin(path=None, fingerprint=str(seed))
    stored = locate(path)
    return Origin(path=stored.origin, fingerprint=stored.fingerprint())


def locate_weights(path: str, fingerprint: str) -> Pretrained:
    """The model with that hash. Of a run folder, any checkpoint may be it."""
    if (stored := locate(path)).fingerprint() == fingerprint:
        return stored
    store = CheckpointStore(RunFolder(Path(path).expanduser().absolute()).checkpoints)
    for step in store.steps():
        if (stored := from_checkpoint(store[step])).fingerprint() == fingerprint:
            return stored
    raise UserError(f"{path} has other weights.")


def find_origin(
    origin: Origin, model: ModelConfig, moved_to: str | None = None, key: str | None = "init_from"
) -> Pretrained:
    """`model` is the run's. `moved_to` is what its config names today, under `key`.

    Without a `key`, the user has no way to name another place.
    """
    if origin.path is None:

        def open_weights() -> Reader:
            from bytelatent.pretrained.starting import random_weights

            return random_weights(model, int(origin.fingerprint))

        return Pretrained(
            f"the initial values of seed {origin.fingerprint}", model, open_weights, None
        )
    for path in filter(None, (origin.path, moved_to)):
        with suppress(UserError):
            return locate_weights(path, origin.fingerprint)
    try:
        locate(origin.path).fingerprint()
        cause = "It has other weights now."
    except UserError as error:
        is_gone = Path(origin.path).is_absolute() and not Path(origin.path).exists()
        cause = "They are not there now." if is_gone else str(error)
    remedy = f"Set {key} to where they are." if key else "Put them back there, or a link to them."
    raise UserError(
        f"This run needs the weights that {origin.path} had when it began, as its base, its "
        f"reference or its teacher. {cause} {remedy}"
    )


def from_checkpoint(checkpoint: Checkpoint) -> Pretrained:
    check_plugins_are_loaded(checkpoint)
    manifest = checkpoint.manifest
    lora = LoraConfig.model_validate(manifest.config.get("lora", {}))

    def open_own_weights() -> Reader:
        from bytelatent.checkpoint.tensors import read_weights

        if is_main_process():  # one reader of every file is enough
            checkpoint.verify()
        return partial(read_weights, checkpoint=checkpoint)

    def open_adapters() -> "Adapters":
        from bytelatent.pretrained.adapters import Adapters

        origin, named = manifest.base, manifest.config["init_from"]
        base = find_origin(origin, manifest.model, named, key=None) if origin else None
        return Adapters.of_run(open_own_weights(), manifest.model, lora, base)

    path = None if manifest.tokenizer == "bytes" else str(checkpoint.path / "tokenizer")
    return Pretrained(
        str(checkpoint.path),
        manifest.model,
        (lambda: open_adapters().merged()) if lora.rank else open_own_weights,
        TokenizerConfig(name=manifest.tokenizer, path=path),
        manifest.add_bos,
        manifest,
        chat_template=_bytes_of(checkpoint.template_file),
        files=lambda: [checkpoint.path / checksums.FILE],
        open_adapters=open_adapters if lora.rank else None,
        carried=checkpoint.carried,
    )


def running_average_of(stored: Pretrained) -> Pretrained:
    if not (stored.manifest and stored.manifest.has_running_average):
        raise UserError(
            f"{stored.origin} has no running average. A run keeps one with optim.average.decay."
        )

    def open_weights() -> Reader:
        from bytelatent.checkpoint.tensors import read_averaged_weights

        stored.open_weights()  # which verifies the files
        return partial(read_averaged_weights, checkpoint=Checkpoint(Path(stored.origin)))

    return replace(stored, open_weights=open_weights)


def _bytes_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _from_hugging_face(files: ModelFiles) -> Pretrained:
    origin = files.hub_name or str(files.folder)
    settings = text_settings(read_json(files.folder / "config.json"))
    model, tokenizer = read_settings(settings, f"{origin}/config.json"), None
    present = {file.name for file in files.folder.iterdir()}
    if model.network.reads_bytes:
        has_bytes = (model.vocab_size or 0) >= ByteTokenizer.vocab_size
        tokenizer = TokenizerConfig(name="bytes") if has_bytes else None
    elif "tokenizer.json" in present or {MODEL_FILE, "tokenizer_config.json"} <= present:
        tokenizer = TokenizerConfig(name="hf", path=origin)
    elif MODEL_FILE in present:
        tokenizer = TokenizerConfig(name="sentencepiece", path=str(files.folder))
    ids = {key: value for key, value in settings.items() if key.endswith("_token_id")}
    open_weights = partial(_open_safetensors, files, model, fp8_block(settings))
    stored = Pretrained(origin, model, open_weights, tokenizer, token_ids=ids, files=files.weights)
    if model.network.reads_bytes:
        return replace(stored, chat_template=_bytes_of(files.folder / TEMPLATE_FILE))
    if (family := find_family(str(model.family))).draft_links:
        with_drafts = partial(_with_draft_layers, stored, files, fp8_block(settings))
        stored = replace(stored, open_draft_layers=with_drafts)
    if not family.carried:
        return stored

    def carried() -> bytes | None:
        from bytelatent.pretrained.hf.weights import pack_carried

        return pack_carried(files.weights(), family, settings)

    return replace(stored, carried=carried)


def _with_draft_layers(
    stored: Pretrained, files: ModelFiles, block: tuple[int, int] | None, most: int
) -> Pretrained:
    from bytelatent.pretrained.hf.weights import count_draft_layers

    family = find_family(str(stored.model.family))
    depth = min(most, count_draft_layers(files.weights(), family, stored.model))
    model = stored.model.model_copy(update={"mtp": MtpConfig(depth=depth)})
    return replace(
        stored, model=model, open_weights=partial(_open_safetensors, files, model, block)
    )


def _open_safetensors(
    files: ModelFiles, model: ModelConfig, block: tuple[int, int] | None
) -> Reader:
    from bytelatent.core.shards import fill
    from bytelatent.pretrained.hf.weights import open_weights

    family = find_family(str(model.family))
    return partial(fill, source=open_weights(files.weights(), family, model, block))
