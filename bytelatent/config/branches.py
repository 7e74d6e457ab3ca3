"""The config of a branch: its parent's, with the command line on top."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from bytelatent.checkpoint.branching import BranchPoint, run_of
from bytelatent.checkpoint.store import Checkpoint, CheckpointStore
from bytelatent.config.experiment_files import escaped, making_room_for
from bytelatent.config.keys import validate
from bytelatent.config.overrides import keys_given, text_given
from bytelatent.config.surgery import with_longer_context
from bytelatent.core.errors import UserError
from bytelatent.core.nested import look_up, replaced_at
from bytelatent.optim.config import SCHEDULES_OF_KEY, OptimConfig
from bytelatent.optim.schedule import learning_rate
from bytelatent.system.run_folder import RunFolder

Values = dict[str, Any]

# These say how one start of the parent went, or would be computed anew for another row length.
_NOT_INHERITED = ("stop", "resume", "flops")
# A checkpoint may come from anyone, so these take effect only if the user names them.
_RUNNING_CODE = (
    *("plugins", "objective.reward.function", "eval.harness.confirm_run_unsafe_code"),
    *(f"launcher.{key}" for key in ("env", "setup", "python", "srun_args", "sbatch")),
)


def find_branch_point(branch_from: str | None, dump_dir: str) -> BranchPoint | None:
    """The one that the run's folder records, or for a new branch, the parent's checkpoint."""
    folder = RunFolder.at(dump_dir)
    newest = CheckpointStore(folder.checkpoints).newest()
    kept = BranchPoint.kept_in(folder) if newest else None
    start_anew = "give this run a new name (or dump_dir)"
    if kept and not (branch_from and kept.is_named_by(branch_from)):
        raise UserError(
            f"{dump_dir} holds a branch that began with branch_from={kept.named_as}. "
            f"Set that again (its files need not exist), or {start_anew}."
        )
    if kept or not branch_from:
        return kept
    if newest:
        raise UserError(
            f"{dump_dir} holds a run that is no branch of {branch_from}. A branch needs a folder "
            f"of its own: {start_anew}."
        )
    point = BranchPoint.find(branch_from)
    if folder.path.resolve().is_relative_to(point.parent.path.resolve()):
        raise UserError(
            f"{dump_dir} lies within the parent's folder, which a branch only reads. "
            f"To put it elsewhere, {start_anew}."
        )
    return point


def find_resumed_checkpoint(branch_from: str | None, dump_dir: str) -> Checkpoint | None:
    """The run's newest sound one, or for a new branch, its parent's. None for a new run."""
    own, _ = CheckpointStore(RunFolder.at(dump_dir).checkpoints).newest_sound()
    if own:
        return own
    point = find_branch_point(branch_from, dump_dir)
    return point.checkpoint if point else None


def register_parents_config(given: Mapping[str, str], subfolder: str | None) -> str | None:
    """Makes it an option of the experiment group, and returns its name. None without a parent."""
    if not (branch_from := text_given(given, "branch_from")):
        return None
    parent = run_of(branch_from).path
    name = text_given(given, "name") or f"{parent.name}_branch"
    above = _folder_above(parent, name)
    dump_dir = Path(text_given(given, "dump_dir") or above / name, subfolder or "")
    point = find_branch_point(branch_from, str(dump_dir))
    assert point is not None

    values = {key: each for key, each in point.manifest.config.items() if key not in _NOT_INHERITED}
    if look_up(values, ["logging", "wandb", "name"]):
        values = replaced_at(values, ["logging", "wandb", "name"], None)
    values = making_room_for(given, escaped(values))
    _check_runs_no_code(values, given, point)
    values |= {"name": escaped(name), "dump_dir": f"{escaped(str(above))}/${{name}}"}
    ConfigStore.instance().store("_of_the_parent", values, "experiment", "_global_")
    return "_of_the_parent"


def _folder_above(parent: Path, name: str) -> Path:
    """Beside runs/study/main, both anneal and study/anneal name runs/study/anneal."""
    folders = Path(name).parent.parts
    is_repeated = parent.parent.parts[-len(folders) :] == folders
    return parent.parents[len(folders)] if is_repeated else parent.parent


def _check_runs_no_code(values: Values, given: Mapping[str, str], point: BranchPoint) -> None:
    for key in _RUNNING_CODE:
        section, _, last = key.rpartition(".")
        is_named = key in given or last in keys_given(section, given)
        if look_up(values, key.split(".")) and not is_named:
            raise UserError(
                f"The parent sets {key}, which runs code, and a checkpoint cannot consent to that. "
                f"Give {key} yourself, or to take all of its settings, add "
                f"+experiment={point.parent.config} and a new name."
            )


def with_branch_settings(values: Values, given: Mapping[str, str], point: BranchPoint) -> Values:
    """All that follows from the parent, apart from an anneal."""
    if not all(isinstance(values.get(section), dict) for section in ("model", "data")):
        return values  # which validation refuses
    origin = point.manifest.config.get("init_from")
    if "init_from" in given and values.get("init_from") != origin:
        raise UserError("branch_from and init_from both give the first weights. Keep one of them.")
    values = values | {"init_from": origin, "data": _with_asked_mix(values["data"], given, point)}
    if origin:  # Such a model is taken from the checkpoint, surgery and all.
        return values
    model = with_longer_context(values["model"], point.manifest.model, values["data"], given)
    return values | {"model": model}


def _with_asked_mix(data: Values, given: Mapping[str, str], point: BranchPoint) -> Values:
    """A change of mix that the parent has passed would otherwise hide the branch's sources."""
    keys = keys_given("data", given)
    if "sources" not in keys or "sources_after" in keys:
        return data
    if "data.sources" in given:
        return data | {"sources_after": {}}
    if any(int(step) <= point.manifest.step for step in data.get("sources_after") or {}):
        raise UserError(
            "The parent's data.sources_after has taken over by this step, so a change within "
            "data.sources would do nothing. Give the whole mix, as in 'data.sources={a:1,b:2}'."
        )
    return data


def with_anneal(values: Values, given: Mapping[str, str], point: BranchPoint | None) -> Values:
    """Spells `anneal` out as keys of `optim`, which is all that the run then stores."""
    if values.get("anneal") is not True or not isinstance(values.get("optim"), dict):
        return values
    if point is None:
        raise UserError("anneal=true is for a branch. Add branch_from=<a run or a checkpoint>.")
    parent = point.manifest
    rate = learning_rate(
        validate(OptimConfig, parent.config["optim"]), parent.step, parent.config["steps"]
    )
    schedule = {key: OptimConfig.model_fields[key].default for key in SCHEDULES_OF_KEY}
    schedule |= {"scheduler": "linear", "schedule_start": parent.step, "warmup": 0}
    schedule |= {"lr": rate, "lr_min_ratio": 0.0, "decay_steps": None}
    own = keys_given("optim", given)
    if not rate and "lr" not in own:
        raise UserError(
            f"The parent's rate is 0 at step {parent.step}, so there is nothing to anneal. "
            "Branch from an earlier checkpoint, or give optim.lr."
        )
    optim = values["optim"] | {key: value for key, value in schedule.items() if key not in own}
    return values | {"optim": optim, "anneal": False}
