"""Builds lm-eval's task objects, on the hub's rows or on local ones."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from lm_eval.config.task import TaskConfig
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.evaluation import embedded_tasks, shuffling
from bytelatent.evaluation.config import EvalConfig, TaskSpec
from bytelatent.evaluation.local_rows import local_rows
from bytelatent.evaluation.task_files import find_stock, name_of, task_folders
from bytelatent.generation.config import CANNOT_SCORE


class TaskLoader:
    def __init__(self, config: EvalConfig) -> None:
        self._config, self._manager = config, _manager_for(config)

    def load(self, spec: TaskSpec) -> dict[str, Any]:
        """In the form that `lm_eval.evaluate` takes. It seeds the global random generators."""
        self.check(spec)
        shuffling.seed_as_lm_eval_does()
        try:
            loaded = self._manager.load(_build(self._manager, spec, self._config))
        except UserError:
            raise
        except Exception as error:  # from the hub, a data file or a template
            cause = str(error).strip().partition("\n")[0][:300]
            raise UserError(
                f"Cannot load the task {name_of(spec)}: {type(error).__name__}: {cause}\n"
                + self._advice(spec, error)
            ) from error
        for name, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):  # A Python class says so only now.
                self._check_consent(name)
            shuffling.pin_documents(task)
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            if task.config.num_fewshot is None:
                task.set_config("num_fewshot", 0)
        return loaded

    def check(self, spec: TaskSpec, can_score: bool = True) -> None:
        """Finds the mistakes that show without the task's rows, and runs none of its code."""
        _check_settings(spec)
        for settings in _tasks_in(self._manager, spec):
            if settings.get("unsafe_code"):
                self._check_consent(settings["task"])
            if not can_score and settings.get("output_type") not in (None, "generate_until"):
                raise UserError(f"eval.harness.tasks: {name_of(spec)}: {CANNOT_SCORE}")

    def names_in(self, spec: TaskSpec) -> list[str]:
        """Of the tasks that it stands for, under which their scores are recorded."""
        return [each["task"] for each in _tasks_in(self._manager, spec)] or [name_of(spec)]

    def has_local_rows(self, spec: TaskSpec) -> bool:
        """For all of its tasks, so that loading it needs no network."""
        tasks = list(_tasks_in(self._manager, spec))
        return bool(tasks) and all(_rows_of(each["task"], self._config) for each in tasks)

    def _check_consent(self, name: str) -> None:
        if not self._config.harness.confirm_run_unsafe_code:
            raise UserError(
                f"The task {name} runs the code that the model writes, with your rights and no "
                "sandbox. To allow that, set eval.harness.confirm_run_unsafe_code=true."
            )

    def _advice(self, spec: TaskSpec, error: Exception) -> str:
        if "HF_ALLOW_CODE_EVAL" in str(error):
            return "Its metric asks for a consent of its own: export HF_ALLOW_CODE_EVAL=1."
        if self.has_local_rows(spec):
            return "Check that its rows have the task's columns, with the types that the hub's do."
        return (
            "If the hub is out of reach, put its rows in <folder>/<task>/<split>.jsonl "
            "and set eval.data_dir=<folder>."
        )


def check_tasks(config: EvalConfig, can_score: bool = True) -> None:
    """Finds the mistakes that show without the hub."""
    loader = TaskLoader(config)
    for spec in config.harness.tasks:
        loader.check(spec, can_score)
        if config.data_dir and loader.has_local_rows(spec):
            with shuffling.keeping_random_state():
                loader.load(spec)


def fetch_tasks(config: EvalConfig) -> None:
    """Loading a task leaves its data and its metrics in the hub's cache."""
    loader = TaskLoader(config)
    with shuffling.keeping_random_state():
        for spec in config.harness.tasks:
            loader.load(spec)


def _check_settings(spec: TaskSpec) -> None:
    known = {field.name for field in fields(TaskConfig)}
    for key in [] if isinstance(spec, str) else spec.keys() - known:
        raise UserError(
            f"eval.harness.tasks: {name_of(spec)} has no setting {key}.{did_you_mean(key, known)}"
        )


def _manager_for(config: EvalConfig) -> TaskManager:
    """Indexes the folders of the named tasks, then of what their groups list, and so on."""
    folders = task_folders(config)
    searched: set[str] = set()
    while True:
        manager = TaskManager(include_path=list(folders), include_defaults=False)
        entries = [_entry(manager, name_of(spec)) for spec in config.harness.tasks]
        missing = {name for entry in entries for name in _missing_members(manager, entry)}
        if not (missing := missing - searched):
            return manager
        searched |= missing
        folders = [folder for folder in find_stock(missing)[0] if folder not in folders] + folders


def _entry(manager: TaskManager, name: str) -> Entry | None:
    """Of a name in the index, or of a task file."""
    if name in manager.task_index:
        return manager.task_index[name]
    try:
        entry = TaskIndex.entry_from_path(Path(name))
        if entry is not None:
            entry.cfg = load_yaml(name, resolve_func=False)
            entry.name = entry.cfg["group" if entry.kind == Kind.GROUP else "task"]
    except (OSError, ValueError, KeyError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the task file {name}: {error}") from None
    return entry


def _missing_members(manager: TaskManager, entry: Entry | None) -> Iterator[str]:
    if entry is not None and entry.kind == Kind.GROUP:
        for name in _member_names(entry.cfg.get("task")):
            if name in manager.task_index:
                yield from _missing_members(manager, manager.task_index[name])
            else:
                yield name


def _tasks_in(manager: TaskManager, spec: TaskSpec) -> Iterator[dict[str, Any]]:
    """The settings of each task that a name stands for, as far as its files tell."""
    changes = {} if isinstance(spec, str) else {k: v for k, v in spec.items() if k != "task"}
    entry = _entry(manager, name_of(spec))
    if entry is None:
        yield {"task": name_of(spec), **changes}
    elif entry.kind in (Kind.TAG, Kind.GROUP):
        members = entry.tags if entry.kind == Kind.TAG else _member_names(entry.cfg.get("task"))
        for member in sorted(members):
            yield from _tasks_in(manager, {"task": member, **changes})
    else:
        yield entry.cfg | changes


def _rows_of(task: str, config: EvalConfig) -> Path | None:
    """The folder that stands in for the task's data on the hub, if there is one."""
    root = embedded_tasks.folder() if task in embedded_tasks.NAMES else config.data_dir
    if root is not None and (folder := Path(root).expanduser() / task).is_dir():
        return folder
    return None


def _member_names(members: Any) -> Iterator[str]:
    if isinstance(members, str):
        yield members
    elif isinstance(members, dict):
        yield from _member_names(members.get("task", members.get("group")))
    elif isinstance(members, list):
        for member in members:
            yield from _member_names(member)


def _build(manager: TaskManager, spec: TaskSpec, config: EvalConfig) -> list[Any]:
    """A stock task with some settings changed, which a flat dictionary would not give."""
    changes = {} if isinstance(spec, str) else {k: v for k, v in spec.items() if k != "task"}
    entry = _entry(manager, name_of(spec)) or Entry(name_of(spec), Kind.TASK, None, cfg=spec)
    factory = _LocalRowsFactory(config)
    built = factory.build(entry, overrides=changes, registry=manager.task_index)
    return built if isinstance(built, list) else [built]


class _LocalRowsFactory(TaskFactory):
    """Applies the eval config to every task that is built, in groups and tags too."""

    def __init__(self, config: EvalConfig) -> None:
        super().__init__()
        self._config = config

    def _build_task(self, entry: Entry, overrides: dict[str, Any] | None) -> Any:
        changes, shots = dict(overrides or {}), self._config.harness.num_fewshot
        # As in lm-eval, a task that asks for no examples gets none.
        if shots is not None and (entry.cfg or {}).get("num_fewshot") != 0:
            changes.setdefault("num_fewshot", shots)
        settings = self._load_full_config(entry, changes)
        changes |= shuffling.processing_once(settings)
        if folder := _rows_of(entry.name, self._config):
            changes |= local_rows(folder, settings)
        with _without_advice_on_custom_rows():
            return super()._build_task(entry, changes)


@contextmanager
def _without_advice_on_custom_rows() -> Iterator[None]:
    """It is about lm-eval's own command line."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "--metadata" not in record.getMessage()

    theirs = logging.getLogger("lm_eval.api.task")
    theirs.addFilter(is_wanted)
    try:
        yield
    finally:
        theirs.removeFilter(is_wanted)
