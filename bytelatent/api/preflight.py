"""What can be checked about a run without torch, and so within a moment."""

from dataclasses import dataclass
from pathlib import Path

from bytelatent.checkpoint.store import Checkpoint, CheckpointStore, Manifest
from bytelatent.config.resume import Change, check_resume
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.core.run_folder import RunFolder
from bytelatent.data.corpus import Corpus
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.evaluation.task_files import task_folders
from bytelatent.models.config import ModelConfig


@dataclass(frozen=True)
class Preflight:
    config: RunConfig
    """With the global batch fixed."""
    folder: RunFolder
    corpus: Corpus
    manifest: Manifest
    """For this run's checkpoints, at the step from which it goes on."""
    resumes: Checkpoint | None
    changes: list[Change]


def preflight(config: RunConfig, ranks: int) -> Preflight:
    """Writes nothing into the run folder."""
    folder = RunFolder(Path(config.dump_dir).expanduser().absolute())
    checkpoint = CheckpointStore(folder.checkpoints).newest()
    saved = checkpoint.manifest if checkpoint else None
    corpus = Corpus.find(config.data, _inherited_tokenizer(config, checkpoint))
    if config.eval.enabled:
        task_folders(config.eval)
    config.distributed.mesh_shape(ranks)

    data = config.data
    if saved and data.global_batch_size is None:
        rows = saved.config["data"]["global_batch_size"]
        data = data.model_copy(update={"global_batch_size": rows})
    config = config.model_copy(update={"data": data.for_ranks(ranks)})
    manifest = Manifest(
        step=saved.step if saved else 0,
        tokens=saved.tokens if saved else 0,
        model=_complete_model(config, corpus.tokenizer),
        tokenizer=corpus.tokenizer.name,
        tokenizer_fingerprint=corpus.tokenizer.fingerprint,
        add_bos=data.add_bos,
        config=config.model_dump(),
    )
    changes = check_resume(saved, manifest, config) if saved else []
    return Preflight(config, folder, corpus, manifest, checkpoint, changes)


def _inherited_tokenizer(config: RunConfig, checkpoint: Checkpoint | None) -> Tokenizer | None:
    """What a run started from may have been pruned since, so a resume uses its own copy."""
    if not (config.init_from and checkpoint):
        return None
    is_same = checkpoint.manifest.config["data"]["tokenizer"] == config.data.tokenizer.model_dump()
    return checkpoint.tokenizer() if is_same else None


def _complete_model(config: RunConfig, tokenizer: Tokenizer) -> ModelConfig:
    multiple = config.model.vocab_multiple_of
    vocab_size = config.model.vocab_size or -(-tokenizer.vocab_size // multiple) * multiple
    if vocab_size < tokenizer.ids_in_use:
        remedy = "Use a tokenizer that fits" if config.init_from else "Raise it, or set it to null"
        raise UserError(
            f"model.vocab_size={vocab_size} is smaller than the tokenizer's "
            f"{tokenizer.ids_in_use} tokens. {remedy}."
        )
    max_seqlen = config.model.max_seqlen or config.data.seq_len
    return config.model.model_copy(update={"vocab_size": vocab_size, "max_seqlen": max_seqlen})
