"""Tells what a path or hub name holds."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from bytelatent.checkpoint.store import Checkpoint, CheckpointStore
from bytelatent.core.errors import UserError
from bytelatent.core.files import read_json
from bytelatent.core.hub import is_hub_name
from bytelatent.core.ranks import is_main_process
from bytelatent.core.run_folder import RunFolder
from bytelatent.data.config import TokenizerConfig
from bytelatent.data.tokenizers import MODEL_FILE, download_tokenizer
from bytelatent.hf.families import FAMILIES
from bytelatent.hf.files import ModelFiles
from bytelatent.hf.settings import read_settings
from bytelatent.models.config import ModelConfig
from bytelatent.pretrained import lingua
from bytelatent.pretrained.base import Pretrained, Reader


def locate(path: str | Path, tokenizer: TokenizerConfig | None = None) -> Pretrained:
    """`tokenizer` takes the place of the model's own."""
    found = _locate(str(path))
    return replace(found, tokenizer_config=tokenizer) if tokenizer else found


def _locate(path: str) -> Pretrained:
    if is_hub_name(path):
        return _from_hugging_face(ModelFiles(download_tokenizer(path), path))
    folder = Path(path).expanduser().absolute()
    if not folder.exists():
        raise UserError(f"There is no model at {folder}. Check the path.")
    checkpoint = CheckpointStore(RunFolder(folder).checkpoints).newest() or Checkpoint(folder)
    if checkpoint.manifest_file.exists():
        return from_checkpoint(checkpoint)
    if (folder / "config.json").exists():
        return _from_hugging_face(ModelFiles(folder))
    if found := lingua.find(folder) or lingua.find(checkpoint.path):
        return found
    raise UserError(
        f"{folder} holds no model. Give a run folder that has a checkpoint, one checkpoint, "
        "a Hugging Face folder (with config.json) or a consolidated Lingua checkpoint."
    )


def from_checkpoint(checkpoint: Checkpoint) -> Pretrained:
    def open_weights() -> Reader:
        from bytelatent.checkpoint.tensors import read_weights

        if is_main_process():  # one reader of every file is enough
            checkpoint.verify()
        return partial(read_weights, checkpoint=checkpoint)

    manifest = checkpoint.manifest
    path = None if manifest.tokenizer == "bytes" else str(checkpoint.path / "tokenizer")
    tokenizer = TokenizerConfig(name=manifest.tokenizer, path=path)
    return Pretrained(
        str(checkpoint.path), manifest.model, open_weights, tokenizer, manifest.add_bos, manifest
    )


def _from_hugging_face(files: ModelFiles) -> Pretrained:
    origin = files.hub_name or str(files.folder)
    settings = read_json(files.folder / "config.json")
    model, tokenizer = read_settings(settings, f"{origin}/config.json"), None
    present = {file.name for file in files.folder.iterdir()}
    if "tokenizer.json" in present or {MODEL_FILE, "tokenizer_config.json"} <= present:
        tokenizer = TokenizerConfig(name="hf", path=origin)
    elif MODEL_FILE in present:
        tokenizer = TokenizerConfig(name="sentencepiece", path=str(files.folder))
    ids = {key: value for key, value in settings.items() if key.endswith("_token_id")}
    return Pretrained(
        origin, model, partial(_open_safetensors, files, model), tokenizer, token_ids=ids
    )


def _open_safetensors(files: ModelFiles, model: ModelConfig) -> Reader:
    from bytelatent.core.shards import fill
    from bytelatent.hf.weights import open_weights

    return partial(fill, source=open_weights(files.weights(), FAMILIES[str(model.family)], model))
