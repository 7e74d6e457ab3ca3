"""Checkpoint folders, and all of their content that is not a tensor."""

import os
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from bytelatent.checkpoint import checksums
from bytelatent.checkpoint.config import CheckpointConfig
from bytelatent.core.errors import UserError
from bytelatent.core.nested import look_up
from bytelatent.data.config import TokenizerName
from bytelatent.data.tokenizers import TEMPLATE_FILE, ByteTokenizer, Tokenizer, load_tokenizer
from bytelatent.models.config import ModelConfig
from bytelatent.system.files import read_json, write_file, write_json
from bytelatent.system.plugins import PluginRecord

# Version 2 has more keys in the model's config, and packs the lanes' counters in data.json.
FORMAT_VERSION = 2
RUNNING_AVERAGE = "optim.average"  # Its tensors are stored as those of a callback of this name.
_STEP = "[0-9]" * 10
_UNFINISHED = ".unfinished"


class Origin(BaseModel):
    """Weights that a run depends on, and that its checkpoints do not hold."""

    path: str | None
    """None for the initial values of a seed."""
    fingerprint: str
    """Or that seed."""


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    tokens: int
    model: ModelConfig
    """With the vocabulary and the context length filled in."""
    tokenizer: TokenizerName
    tokenizer_fingerprint: str
    add_bos: bool
    config: dict[str, Any]
    """The whole run's, when this was saved."""
    base: Origin | None = None
    """Of a checkpoint that has only what LoRA trains."""
    reference: Origin | None = None
    teacher: Origin | None = None
    plugins: list[PluginRecord] = []

    @property
    def has_running_average(self) -> bool:
        return bool(look_up(self.config, ["optim", "average", "decay"]))


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def manifest_file(self) -> Path:
        return self.path / "manifest.json"

    @cached_property
    def manifest(self) -> Manifest:
        fields = read_json(self.manifest_file)
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade bytelatent."
            )
        try:
            return Manifest.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            raise self.damaged(f"manifest.json: {problem['loc']}: {problem['msg']}") from None

    def damaged(self, cause: str) -> UserError:
        return UserError(
            f"The checkpoint {self.path} is damaged ({cause}). "
            "Restore it, or move it out of its folder to use the one before."
        )

    def verify(self) -> None:
        if cause := self.find_damage(slice(None)):
            raise self.damaged(cause)

    def find_damage(self, share: slice = slice(0)) -> str | None:
        """By default it takes a moment, and reads none of the tensors' files."""
        try:
            return checksums.find_damage(self.path, share)
        except OSError as error:  # which may be the machine's fault, and no reason to fall back
            raise UserError(
                f"Cannot read {error.filename or self.path}: {error.strerror}."
            ) from None

    def tokenizer(self) -> Tokenizer:
        # Bytes need no file, so loading them reads none. A chat model of bytes still has this one.
        if self.manifest.tokenizer == "bytes" and self.template_file.exists():
            return ByteTokenizer({TEMPLATE_FILE: self.template_file.read_bytes()})
        return load_tokenizer(self.manifest.tokenizer, self.path / "tokenizer")

    @property
    def template_file(self) -> Path:
        return self.path / "tokenizer" / TEMPLATE_FILE

    @property
    def carried_file(self) -> Path:
        return self.path / "carried.safetensors"

    def carried(self) -> bytes | None:
        return self.carried_file.read_bytes() if self.carried_file.exists() else None

    def data_state(self) -> dict[str, Any]:
        return read_json(self.path / "data.json")

    def describe(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer,
        data: dict[str, Any],
        shards: checksums.Checksums,
        left_out: Collection[str] = (),
    ) -> None:
        """`left_out` names files in its folder that are no part of it."""
        tokenizer.save(self.path / "tokenizer")
        write_json(self.path / "data.json", data)
        # An export takes over the manifest of its origin, which may be of an earlier version.
        manifest = manifest.model_copy(update={"format_version": FORMAT_VERSION})
        write_file(self.manifest_file, manifest.model_dump_json(indent=2))
        files = filter(Path.is_file, self.path.rglob("*"))
        others = [file for file in files if file.name not in (*shards, *left_out)]
        write_json(self.path / checksums.FILE, shards | checksums.measure(self.path, others))

    @property
    def evaluation_mark(self) -> Path:
        """While this file exists, an evaluation is owed and the checkpoint is not pruned."""
        return self.path / "awaits_evaluation"

    def foreign_files(self) -> list[str]:
        """What someone has put into its folder since, such as an export or notes."""
        ours = checksums.listed_files(self.path) | {self.evaluation_mark.name}
        files = (file for file in self.path.rglob("*") if not file.is_dir() or file.is_symlink())
        # NFS names a deleted file so for as long as a reader has it open.
        names = {str(f.relative_to(self.path)) for f in files if not f.name.startswith(".nfs")}
        return sorted(names - ours)


@dataclass(frozen=True)
class CheckpointStore:
    """A step's folder appears by a rename from a hidden, unfinished one, and goes by a rename back.

    On a disk it is therefore complete or absent. A mounted object store renames file by file, so
    a step that lacks files while its unfinished folder is still there counts as absent too.
    """

    path: Path

    def __getitem__(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f"{step:010d}")

    def steps(self) -> list[int]:
        steps = sorted(int(folder.name) for folder in self.path.glob(_STEP))
        return [step for step in steps if not self._is_half_renamed(step)]

    def _is_half_renamed(self, step: int) -> bool:
        return self.unfinished(step).path.exists() and self[step].find_damage() is not None

    def newest(self) -> Checkpoint | None:
        return self[steps[-1]] if (steps := self.steps()) else None

    def newest_sound(
        self, find_damage: Callable[[Checkpoint], str | None] = Checkpoint.find_damage
    ) -> tuple[Checkpoint | None, dict[int, str]]:
        """Also returns the later steps, each with its damage. It never falls back to nothing."""
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            if (cause := find_damage(self[step])) is None:
                return self[step], damaged
            damaged[step] = cause
        if damaged:
            newest = self[max(damaged)]
            raise UserError(
                f"The checkpoint {newest.path} is damaged ({damaged[max(damaged)]}), and there is "
                "no sound one before it. Restore one, or start a run with a new name."
            )
        return None, damaged

    def set_aside(self, step: int) -> Path:
        names = (self.path / f"damaged-{step:010d}-{n}" for n in count(1))
        return self[step].path.rename(next(name for name in names if not name.exists()))

    def awaiting_evaluation(self) -> list[int]:
        return [step for step in self.steps() if self[step].evaluation_mark.exists()]

    def unfinished(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f".{step:010d}{_UNFINISHED}")

    def commit(self, step: int) -> None:
        _sync(self.unfinished(step).path)
        self.unfinished(step).path.rename(self[step].path)
        _sync(self.path)

    def prune(self, config: CheckpointConfig) -> dict[int, list[str]]:
        """Returns the steps that are spared because they hold others' files, with those files."""
        steps, spared = self.steps(), {}
        for step in set(steps) - config.survivors(steps) - set(self.awaiting_evaluation()):
            checkpoint = self[step]
            if checkpoint.path.is_symlink():  # Whoever moved it elsewhere wants it kept there.
                checkpoint.path.unlink()
            elif foreign := checkpoint.foreign_files():
                spared[step] = foreign
            else:
                shutil.rmtree(checkpoint.path.rename(self.unfinished(step).path))
        return spared

    def discard_unfinished(self, step: int) -> None:
        if self[step].path.exists() and self._is_half_renamed(step):
            _remove(self[step].path)
        _remove(self.unfinished(step).path)

    def remove_unfinished(self) -> None:
        for folder in self.path.glob(f".{_STEP}{_UNFINISHED}"):
            self.discard_unfinished(int(folder.stem.lstrip(".")))


def _remove(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def _sync(folder: Path) -> None:
    """Puts a folder's entries on the disk, so that a power cut cannot undo them out of order."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
