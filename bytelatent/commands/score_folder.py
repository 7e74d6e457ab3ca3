"""The `dump_dir` of apps.eval. It holds one model's scores, and records whose they are."""

import json
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from bytelatent.commands.score_owners import Scored, checkpoints_of, is_same_model
from bytelatent.core.errors import UserError
from bytelatent.evaluation.rows import IDENTITY, identity_of, is_our_row
from bytelatent.pretrained.base import Pretrained
from bytelatent.system.files import Row, write_file
from bytelatent.system.ownership import is_our_environment
from bytelatent.system.run_folder import JOB_RECORD, RunFolder

logger = logging.getLogger(__name__)

_RECORD, _LOCK = "scored.json", ".scored.lock"
# Another number of ranks or another device moves a score by about this much at most.
_SAME_SCORE = 1e-3


class _Record(BaseModel):
    models: list[Scored]
    """One for each step that was scored."""
    unattributed: list[tuple[int | str | None, ...]]
    """The identities of the rows that were there before this record, whose model is unknown."""


class ScoreFolder:
    """Making one checks the folder. Nothing is written until there are scores to add."""

    def __init__(self, folder: RunFolder, stored: Pretrained) -> None:
        self._folder, self._model = folder, Scored.of(stored)
        self._record_file = folder.path / _RECORD
        self._run_steps = checkpoints_of(folder)
        self.is_a_run = bool(self._run_steps) or is_our_environment(folder.environment)
        self.has_added = False
        self._check_is_writable()
        if unattributed := self._checked_record().unattributed:
            logger.warning(
                "%s does not say whose %d earlier row(s) it holds. They stay, and only an equal "
                "result takes the place of one.",
                *(folder.path, len(unattributed)),
            )

    def add(self, table: Path, rows: list[Row]) -> None:
        """They take the place of this model's earlier rows of the same step and task."""
        if not rows:
            return
        with self._leaving_nothing_if_it_fails():
            self._folder.create()
            with FileLock(self._folder.path / _LOCK):
                record = self._checked_record()  # Another command may have come first.
                self._attribute(rows, record)
                if not self.is_a_run:  # whose checkpoints say whose it is
                    write_file(self._record_file, record.model_dump_json(indent=2))
                self._folder.record(table, rows, IDENTITY)
        self.has_added = True

    def _check_is_writable(self) -> None:
        path = self._folder.path
        nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise UserError(
                f"{nearest} is not a folder that you can write. Choose another dump_dir."
            )

    def _checked_record(self) -> _Record:
        """What the folder holds, if this model may add to it."""
        folder, model = self._folder, self._model
        is_launched = folder.claim.exists() or (folder.logs / JOB_RECORD).exists()
        if is_launched and not self.is_a_run:
            raise UserError(
                f"{folder.path} awaits a run that was launched. Choose another dump_dir."
            )

        if self._run_steps:
            record = _Record(models=self._run_steps, unattributed=[])
        else:
            rows, saved = self._rows(), self._saved_record()
            if not (rows and saved and saved.models):
                return _Record(models=[], unattributed=list(rows))
            record = saved
        if not (is_same_model(model, record.models) or self._is_where_the_run_began()):
            owner = next((m for m in record.models if m.step == model.step), record.models[-1])
            cause = (
                "before its weights changed" if owner.path == model.path else f"not {model.path}"
            )
            raise UserError(
                f"{folder.path} holds the scores of another model: {owner.path}, {cause}. "
                "Give each model its own dump_dir; apps.report compares several."
            )
        return record

    def _is_where_the_run_began(self) -> bool:
        """A pretrained model is step 0 of the run that tunes it."""
        if self._model.manifest or not self._run_steps:
            return False
        manifest = self._run_steps[-1].manifest
        origin = manifest.config["init_from"] if manifest else None
        return bool(origin) and Path(str(origin)).resolve() == Path(self._model.path).resolve()

    def _saved_record(self) -> _Record | None:
        if not self._record_file.exists():
            return None
        try:
            return _Record.model_validate_json(self._record_file.read_bytes())
        except (OSError, ValidationError):
            raise _not_ours(self._record_file) from None

    def _rows(self) -> dict[tuple[int | str | None, ...], Row]:
        """By identity. Adding rows writes a table anew, so it must hold nothing but ours."""
        found = {}
        for table in filter(Path.exists, (self._folder.evals, self._folder.samples)):
            try:
                rows = [
                    json.loads(line) for line in table.read_bytes().splitlines() if line.strip()
                ]
            except (OSError, ValueError):
                raise _not_ours(table) from None
            for row in rows:
                if not is_our_row(row, table == self._folder.samples) or identity_of(row) in found:
                    raise _not_ours(table)
                found[identity_of(row)] = row
        return found

    def _attribute(self, rows: list[Row], record: _Record) -> None:
        """A row of unknown origin is taken for this model's if this model gives it again."""
        earlier = self._rows() if record.unattributed else {}
        added = set(map(identity_of, rows))
        for row in (row for row in rows if identity_of(row) in record.unattributed):
            old = earlier.get(identity_of(row), row)
            if not _is_same_result(old, row):
                raise UserError(
                    f"{self._folder.path} has\n  {json.dumps(old)}\nand {self._model.path} gives\n"
                    f"  {json.dumps(row)}\nThe folder does not say whose the first is, so it "
                    "stays. Choose another dump_dir, or delete that row."
                )
        record.unattributed = [each for each in record.unattributed if each not in added]
        if all(each.step != self._model.step for each in record.models):
            record.models.append(self._model)

    @contextmanager
    def _leaving_nothing_if_it_fails(self) -> Iterator[None]:
        path = self._folder.path
        files = [self._record_file, path / _LOCK, path / ".results.lock"]
        new = [each for each in (*files, path, *path.parents) if not os.path.lexists(each)]
        tables = [self._folder.evals, self._folder.samples]
        had_scores = any(map(Path.exists, tables))
        try:
            yield
        except BaseException:
            # Scores that have appeared meanwhile are another command's, and so is their record.
            if had_scores or not any(map(Path.exists, tables)):
                for each in new:
                    remove = each.rmdir if each.is_dir() else each.unlink
                    with suppress(OSError):
                        remove()
            raise


def _is_same_result(old: Row, new: Row) -> bool:
    if "text" in new:
        return old["text"] == new["text"]
    if old["value"] is None:  # JSON has no NaN or infinity.
        return not math.isfinite(new["value"])
    return math.isclose(old["value"], new["value"], rel_tol=_SAME_SCORE)


def _not_ours(path: Path) -> UserError:
    return UserError(
        f"{path} is not as apps.eval writes it, and would be overwritten. "
        "Choose another dump_dir, or move that file away."
    )
