"""Refuses a start that would overwrite or delete what a user wrote or trained."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from bytelatent.checkpoint.branching import BranchPoint
from bytelatent.checkpoint.config import CheckpointConfig
from bytelatent.checkpoint.store import CheckpointStore, Manifest
from bytelatent.config.keys import flatten
from bytelatent.config.resume import Change
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.system.display import abridged
from bytelatent.system.long_tables import end_of_step
from bytelatent.system.ownership import is_our_environment, is_our_failure_log, is_our_report
from bytelatent.system.run_folder import RunFolder

logger = logging.getLogger(__name__)

_LONGEST_NAME = 255


def check_folder(folder: RunFolder, saved: Manifest | None) -> None:
    """`saved` is of the checkpoint from which the run goes on, if it has one."""
    if any(len(os.fsencode(name)) > _LONGEST_NAME for name in folder.path.parts):
        raise UserError(
            f"{folder.path} has a name of more than {_LONGEST_NAME} bytes, which no disk allows. "
            "Choose a shorter name (or dump_dir)."
        )
    if saved is None and not is_our_environment(folder.environment):
        if in_the_way := [str(path.relative_to(folder.path)) for path in _foreign_files(folder)]:
            raise UserError(
                f"{folder.path} is not from a run of ours, and this one would overwrite its "
                f"{abridged(in_the_way)}. Choose another dump_dir, or move that away."
            )
        return
    folder.check_same_kind_of_gpu()
    if saved is None and (step := folder.last_saved_step(search_log=True)):
        raise UserError(
            f"{folder.path} holds a run that saved step {step}, but {folder.checkpoints} has no "
            "checkpoint now. To go on, put them back or link them there. To train from the "
            "start, give this run a new name (or dump_dir), or delete the folder."
        )
    for table in folder.tables:  # This refuses rows that a run cannot have written.
        end_of_step(table, saved.step if saved else 0)


def _foreign_files(folder: RunFolder) -> Iterator[Path]:
    """Under the names that a run writes. A launch may have made some before the run starts."""
    names = [folder.config, folder.environment, folder.attention, *folder.tables]
    names += sorted(folder.logs.glob("rank*.log"))
    if BranchPoint.kept_in(folder) is None:
        names.append(folder.branch_point)
    if not is_our_report(folder.report):
        names.append(folder.report)
    if not is_our_failure_log(folder.failures):
        names.append(folder.failures)
    if not folder.claim.exists():
        names += [folder.logs / "local.log", folder.logs / "launched.json"]
    yield from (path for path in names if path.exists() or path.is_symlink())

    # An empty one is fine: people link these to a larger disk before they start.
    for path in (folder.checkpoints, folder.tensorboard, folder.profiling):
        if path.is_dir() and any(path.iterdir()):
            yield path


def check_retention(folder: RunFolder, saved: Manifest, config: RunConfig) -> list[Change]:
    """Checkpoints that were saved to be kept go only with `resume.accept_changes`.

    Returns the changes to `checkpoint` that were accepted in this way.
    """
    old, new = CheckpointConfig.model_validate(saved.config["checkpoint"]), config.checkpoint
    steps = CheckpointStore(folder.checkpoints).steps()
    lost_now = old.survivors(steps) - new.survivors(steps)
    lost_later = old.survivors_at(config.steps, steps) - new.survivors_at(config.steps, steps)
    if not (lost := sorted(lost_now | lost_later)):
        return []

    old_keys, new_keys = flatten(old), flatten(new)
    changes = [
        Change(f"checkpoint.{key}", old_keys[key], new_keys[key])
        for key in old_keys
        if old_keys[key] != new_keys[key]
    ]
    listed = ", ".join(map(str, lost))
    if not config.resume.accept_changes:
        raise UserError(
            "\n".join(
                [
                    f"{folder.path} keeps the checkpoints of steps {listed}, which would be "
                    "deleted under these keys:",
                    *map(str, changes),
                    "Undo that, or add resume.accept_changes=true to let them go.",
                ]
            )
        )
    logger.warning("The checkpoints of steps %s are no longer kept, and will be deleted.", listed)
    return changes
