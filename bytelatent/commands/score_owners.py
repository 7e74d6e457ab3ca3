"""Tells whether a model is the one whose scores a folder holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from bytelatent.checkpoint.store import CheckpointStore, Manifest
from bytelatent.config.keys import validate
from bytelatent.config.resume import check_resume
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.locate import from_checkpoint
from bytelatent.system.long_tables import rows_from
from bytelatent.system.run_folder import RunFolder
from bytelatent.train.config import ResumeConfig


class Scored(BaseModel):
    """A model at one step."""

    path: str
    """Where it was. It is known by its fingerprint, so it may move."""
    step: int
    fingerprint: str
    manifest: Manifest | None
    """Of a checkpoint of ours. The run's other steps are known by it."""

    @classmethod
    def of(cls, stored: Pretrained) -> Self:
        manifest = stored.manifest
        step = manifest.step if manifest else 0
        if manifest and "launcher" in manifest.config:
            # Scores get passed around, and a job's variables may hold an access token.
            config = manifest.config | {"launcher": manifest.config["launcher"] | {"env": {}}}
            manifest = manifest.model_copy(update={"config": config})
        return cls(
            path=stored.origin, step=step, fingerprint=stored.fingerprint(), manifest=manifest
        )


def checkpoints_of(run: RunFolder) -> list[Scored]:
    """Those that can be read. A damaged one says nothing about the others."""
    store, found = CheckpointStore(run.checkpoints), []
    for step in store.steps():
        try:
            found.append(Scored.of(from_checkpoint(store[step])))
        except (UserError, OSError):
            continue
    return found


def is_same_model(model: Scored, known: Sequence[Scored]) -> bool:
    """The same weights as were scored at its step, or another step of the same run."""
    fingerprints = {each.step: each.fingerprint for each in known}
    if model.step in fingerprints:
        return fingerprints[model.step] == model.fingerprint
    if model.manifest is None:
        return False

    # The best witness is a checkpoint of a scored step that the model's run has kept.
    path = Path(model.path)
    run = RunFolder(path.parent.parent)
    if path.parent != run.checkpoints:  # It was taken out of its run, and has no neighbours.
        run = RunFolder(path)
    for kept in checkpoints_of(run):
        if kept.step in fingerprints:
            return fingerprints[kept.step] == kept.fingerprint
    other = known[-1].manifest
    return other is not None and _could_be_one_run(other, model.manifest, run)


def _could_be_one_run(other: Manifest, own: Manifest, run: RunFolder) -> bool:
    """Their configs agree on what is learned, but for changes that `run` accepted on a resume."""
    earlier, later = sorted((other, own), key=lambda manifest: manifest.step)
    # A resume may move the run or its data. Where both differ, these are two experiments.
    has_other_name = other.config["name"] != own.config["name"]
    if has_other_name and other.config["data"]["root_dir"] != own.config["data"]["root_dir"]:
        return False
    config = validate(RunConfig, later.config)
    config = config.model_copy(update={"resume": ResumeConfig(accept_changes=True)})
    try:
        differences = check_resume(earlier, later, config)
    except UserError:
        return False

    accepted = list(rows_from(run.changes))
    return all(
        any((row["key"], row["old"]) == (change.key, change.old) for row in accepted)
        and any((row["key"], row["new"]) == (change.key, change.new) for row in accepted)
        for change in differences
    )
