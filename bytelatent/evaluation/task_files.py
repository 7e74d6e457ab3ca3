"""Finds the files that define tasks. lm-eval's own index parses all 14,000, for half a minute."""

import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.evaluation import embedded_tasks
from bytelatent.evaluation.config import EvalConfig, TaskSpec

# A top-level `task`, `group` or `tag`, with the lines below it that belong to its value.
_DEFINITION = re.compile(
    r"""^["']?(task|group|tag)["']? *:(.*(?:\n(?:[ #\]-].*)?$)*)""", re.MULTILINE
)
_PLAIN_NAME = re.compile(r"""(["']?)([\w.+-]+)\1""")
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def name_of(task: TaskSpec) -> str:
    return task if isinstance(task, str) else task["task"]


def is_defined_inline(task: TaskSpec) -> bool:
    return isinstance(task, dict) and "doc_to_text" in task and "dataset_path" in task


def has_only_embedded_tasks(config: EvalConfig) -> bool:
    return all(task in embedded_tasks.NAMES for task in config.harness.tasks)


def task_folders(config: EvalConfig) -> list[Path]:
    """The folders that define the config's tasks. Refuses a name that none defines."""
    for key, folder in (
        ("data_dir", config.data_dir),
        ("harness.include_path", config.harness.include_path),
    ):
        if folder and not Path(folder).expanduser().is_dir():
            raise UserError(f"eval.{key}: there is no folder {Path(folder).absolute()}.")
    own = [Path(config.harness.include_path).expanduser()] if config.harness.include_path else []
    wanted = {name_of(task) for task in config.harness.tasks if not is_defined_inline(task)}
    if wanted & set(embedded_tasks.NAMES):
        own.insert(0, embedded_tasks.folder())
    known = {*embedded_tasks.NAMES, *(name for folder in own for name in _names_in(folder))}
    wanted = {
        name
        for name in wanted - known
        if not (name.endswith((".yaml", ".yml")) and os.path.isfile(os.path.expanduser(name)))
    }
    stock, stock_names = find_stock(wanted)
    if unknown := sorted(wanted - stock_names):
        raise UserError(
            f"eval.harness.tasks: there is no task or task file {unknown[0]}."
            f"{did_you_mean(unknown[0], known | stock_names)} "
            "For your own tasks, give the .yaml file or set eval.harness.include_path."
        )
    return stock + own


def find_stock(wanted: Iterable[str]) -> tuple[list[Path], set[str]]:
    """lm-eval's folders that define `wanted`, and every name seen on the way to them."""
    if not (missing := set(wanted)):
        return [], set()
    folders, seen = [], set[str]()
    spec = importlib.util.find_spec("lm_eval")
    assert spec and spec.origin
    candidates = sorted(
        path for path in Path(spec.origin).with_name("tasks").iterdir() if path.is_dir()
    )
    # A task's folder mostly begins as its name does.
    candidates.sort(key=lambda folder: not any(name[:3] == folder.name[:3] for name in missing))
    for folder in candidates:
        keys = {name: key for key, name in _definitions_in(folder)}
        seen |= keys.keys()
        if found := keys.keys() & missing:
            folders.append(folder)
            # A tag may have more tasks in any other folder, so the search for it goes on.
            missing -= {name for name in found if keys[name] != "tag"}
            if not missing:
                break
    return folders, seen


def _names_in(folder: Path) -> set[str]:
    return {name for _, name in _definitions_in(folder)}


def _definitions_in(folder: Path) -> Iterator[tuple[str, str]]:
    """Each name, after the key that gives it: task, group or tag."""
    for parent, _, files in os.walk(folder):
        # Templates, which carry most tags, end in _yaml or in nothing.
        for file in (file for file in files if file.endswith("yaml") or "." not in file):
            text = Path(parent, file).read_text("utf-8-sig", errors="replace").replace("\r", "")
            for key, value in _DEFINITION.findall(text):
                yield from ((key, name) for name in _names_of(key, value))


def _names_of(key: str, text: str) -> list[str]:
    """A name may hold any character, so all but the plainest are left to YAML's own parser."""
    if plain := _PLAIN_NAME.fullmatch(text.strip()):
        return [plain[2]]
    try:
        value = yaml.load(f"name:{text}", _Loader)["name"]
    except yaml.YAMLError:
        return []
    # The tasks that a group lists are defined elsewhere.
    names = value if key == "tag" and isinstance(value, list) else [value]
    return [name for name in names if isinstance(name, str) and name]
