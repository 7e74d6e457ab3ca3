"""Builds lm-eval's task objects, on the hub's rows or on local ones."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import datasets
from lm_eval.config.task import TaskConfig
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, Kind, TaskIndex

from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.data.formats.reading import read_all_fields
from bytelatent.evaluation import embedded_tasks
from bytelatent.evaluation.config import EvalConfig, TaskSpec
from bytelatent.evaluation.task_files import find_stock, name_of, task_folders
from bytelatent.generation.config import CANNOT_SCORE

_FEWSHOT_SEED = 1234  # lm-eval's own
_SPLIT_KEYS = ("test_split", "validation_split", "training_split")


class TaskLoader:
    def __init__(self, config: EvalConfig) -> None:
        self._config, self._manager = config, _manager_for(config)

    def load(self, spec: TaskSpec) -> dict[str, Any]:
        """In the form that `lm_eval.evaluate` takes."""
        _check_settings(spec)
        try:
            loaded = self._manager.load(_build(self._manager, spec, self._config))
        except UserError:
            raise
        except Exception as error:  # from the hub, a data file or a template
            cause = str(error).partition("\n")[0][:300]
            raise UserError(
                f"Cannot load the task {name_of(spec)}: {type(error).__name__}: {cause}\n"
                "If the hub is out of reach, put its rows in <folder>/<task>/<split>.jsonl "
                "and set eval.data_dir=<folder>."
            ) from error
        for task in loaded["tasks"].values():
            task.set_fewshot_seed(_FEWSHOT_SEED)
            if task.config.num_fewshot is None:
                task.set_config("num_fewshot", 0)
        return loaded

    def output_type(self, spec: TaskSpec) -> str | None:
        """As far as its own file tells, so not of a group."""
        entry = _entry(self._manager, name_of(spec))
        settings = (entry and entry.cfg) or {}
        return (settings | (spec if isinstance(spec, dict) else {})).get("output_type")


def check_tasks(config: EvalConfig, can_score: bool = True) -> None:
    """Finds the mistakes that show without the hub."""
    loader = TaskLoader(config)
    for spec in config.harness.tasks:
        _check_settings(spec)
        if not can_score and loader.output_type(spec) not in (None, "generate_until"):
            raise UserError(f"eval.harness.tasks: {name_of(spec)}: {CANNOT_SCORE}")
        if config.data_dir and Path(config.data_dir, name_of(spec)).expanduser().is_dir():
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
    return manager.task_index.get(name) or TaskIndex.entry_from_path(Path(name))


def _missing_members(manager: TaskManager, entry: Entry | None) -> Iterator[str]:
    if entry is not None and entry.kind == Kind.GROUP:
        for name in _member_names(entry.cfg["task"]):
            if name in manager.task_index:
                yield from _missing_members(manager, manager.task_index[name])
            else:
                yield name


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
        root = (
            embedded_tasks.folder() if entry.name in embedded_tasks.NAMES else self._config.data_dir
        )
        if root is not None and (folder := Path(root).expanduser() / entry.name).is_dir():
            changes |= _local_rows(folder, self._load_full_config(entry, changes))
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


def _local_rows(folder: Path, task: dict[str, Any]) -> dict[str, Any]:
    """The settings that point a task at a folder. Only the splits that it reads must be there."""
    needed = [task.get("test_split") or task.get("validation_split")]
    fewshot = task.get("fewshot_config") or {}
    if task.get("num_fewshot") and not fewshot.get("samples"):
        preferred = (task.get(key) for key in ("fewshot_split", *reversed(_SPLIT_KEYS)))
        needed.append(fewshot.get("split") or next(filter(None, preferred)))
    splits = {split: _read_split(folder / f"{split}.jsonl") for split in dict.fromkeys(needed)}
    # lm-eval opens every split that a task names, whether it reads it or not.
    named = [*(task.get(key) for key in (*_SPLIT_KEYS, "fewshot_split")), fewshot.get("split")]
    rows = datasets.DatasetDict(dict.fromkeys(filter(None, named), splits[needed[0]]) | splits)
    return {"custom_dataset": lambda **_: rows}


def _read_split(path: Path) -> datasets.Dataset:
    if not path.is_file():
        raise UserError(f"The task {path.parent.name} reads {path}, which does not exist. Add it.")
    rows = list(read_all_fields(path))
    if not rows:
        raise UserError(f"{path} is empty. Put one of the task's documents on each line.")
    return datasets.Dataset.from_list(rows)
