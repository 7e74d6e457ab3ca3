"""The checkpoint at which a branch leaves its parent.

The branch links that checkpoint's files into its own folder. From then on it resumes as any run
does, and needs nothing of the parent.
"""

import math
import os
import shutil
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

from bytelatent.checkpoint import checksums
from bytelatent.checkpoint.store import Checkpoint, CheckpointStore, Manifest
from bytelatent.core.errors import UserError
from bytelatent.system.files import read_json, write_json, write_rows
from bytelatent.system.long_tables import count_lines, evenly_spaced_rows, rows_from
from bytelatent.system.run_folder import RunFolder

_MOST_PARENT_ROWS = 12_000


def run_of(path: str | Path) -> RunFolder:
    """The run that a path is, or is a checkpoint of. Neither need exist."""
    folder = Path(os.path.abspath(Path(path).expanduser()))
    is_in_a_run = folder.parent == RunFolder(folder.parent.parent).checkpoints
    return RunFolder(folder.parent.parent if is_in_a_run and folder.name.isdigit() else folder)


@dataclass(frozen=True)
class BranchPoint:
    named_as: str
    """The value of `branch_from`."""
    checkpoint: Checkpoint
    """The parent's, which may be gone once it is linked."""
    manifest: Manifest

    @classmethod
    def find(cls, branch_from: str) -> Self:
        """A run folder stands for its newest checkpoint."""
        folder = RunFolder.at(branch_from)
        checkpoint = CheckpointStore(folder.checkpoints).newest() or Checkpoint(folder.path)
        if not checkpoint.manifest_file.exists():
            steps = CheckpointStore(run_of(branch_from).checkpoints).steps()
            remedy = "Name a run or one of its checkpoints. For any other model, use init_from."
            if steps:
                remedy = f"That run has kept the steps {', '.join(map(str, steps))}."
            raise UserError(f"branch_from={branch_from} holds no checkpoint. {remedy}")
        if cause := checkpoint.find_damage():
            raise checkpoint.damaged(cause)
        if not checkpoint.data_state():
            raise UserError(
                f"branch_from={branch_from} holds only weights, without an optimizer's state or a "
                "position in the data. Use init_from."
            )
        return cls(branch_from, checkpoint, checkpoint.manifest)

    @classmethod
    def kept_in(cls, folder: RunFolder) -> Self | None:
        if not folder.branch_point.exists():
            return None
        record = read_json(folder.branch_point)
        try:
            checkpoint = Checkpoint(Path(record["checkpoint"]))
            return cls(record["named_as"], checkpoint, Manifest.model_validate(record["manifest"]))
        except (KeyError, TypeError, ValueError):
            return None  # It is a user's file of the same name.

    @property
    def parent(self) -> RunFolder:
        return run_of(self.checkpoint.path)

    def is_named_by(self, branch_from: str) -> bool:
        own = (self.checkpoint.path.resolve(), self.parent.path.resolve())
        return branch_from == self.named_as or Path(branch_from).expanduser().resolve() in own

    def parent_is_still_there(self, branch: RunFolder) -> bool:
        """Another run may have taken its path. The branch's copy of its curve tells them apart."""
        if not self.parent.config.exists():
            return False
        if (copied := next(iter(rows_from(branch.parent_metrics)), None)) is None:
            return self.parent.read_config().get("seed") == self.manifest.config["seed"]
        rows = chain(rows_from(self.parent.parent_metrics), rows_from(self.parent.metrics))
        same_step = next((row for row in rows if row["step"] == copied["step"]), {})
        return same_step.get("loss") == copied.get("loss")

    def keep_in(self, folder: RunFolder) -> None:
        """Does nothing in a folder that has a checkpoint already."""
        store, step = CheckpointStore(folder.checkpoints), self.manifest.step
        if store.steps():
            return
        folder.logs.mkdir(parents=True, exist_ok=True)
        folder.rewind(0)
        self._copy_curve(folder)
        if self.parent.attention.exists():  # Another kernel would round otherwise.
            shutil.copyfile(self.parent.attention, folder.attention)
        origin = {"named_as": self.named_as, "checkpoint": str(self.checkpoint.path), "step": step}
        write_json(folder.branch_point, origin | {"manifest": self.manifest.model_dump()})

        store.discard_unfinished(step)
        for name in {checksums.FILE, *checksums.listed_files(self.checkpoint.path)}:
            _link_or_copy(self.checkpoint.path / name, store.unfinished(step).path / name)
        store.commit(step)
        folder.note_save(step)

    def _copy_curve(self, folder: RunFolder) -> None:
        rows = []
        for table in (self.parent.parent_metrics, self.parent.metrics):
            stride = math.ceil(count_lines(table) / _MOST_PARENT_ROWS) or 1
            rows += evenly_spaced_rows(table, stride)
        write_rows(folder.parent_metrics, (r for r in rows if r["step"] <= self.manifest.step))


def _link_or_copy(source: Path, target: Path) -> None:
    """A checkpoint's files never change, so a hard link is as good as a copy."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:  # It lies on another disk, or belongs to someone else.
        shutil.copyfile(source, target)
