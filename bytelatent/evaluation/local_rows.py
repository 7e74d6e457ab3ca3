"""Files that stand in for a task's data on the hub: <data_dir>/<task>/<split>.jsonl."""

import logging
from pathlib import Path
from typing import Any

import datasets
import pyarrow

from bytelatent.core.errors import UserError
from bytelatent.data.formats.reading import read_all_fields

logger = logging.getLogger(__name__)

_SPLIT_KEYS = ("test_split", "validation_split", "training_split")


def local_rows(folder: Path, task: dict[str, Any]) -> dict[str, Any]:
    """The settings that point a task at a folder. Only the splits that it reads must be there."""
    needed = [task.get("test_split") or task.get("validation_split")]
    fewshot = task.get("fewshot_config") or {}
    if task.get("num_fewshot") and not fewshot.get("samples"):
        preferred = (task.get(key) for key in ("fewshot_split", *reversed(_SPLIT_KEYS)))
        needed.append(fewshot.get("split") or next(filter(None, preferred)))
    splits = {split: read_split(folder / f"{split}.jsonl") for split in dict.fromkeys(needed)}
    # lm-eval opens every split that a task names, whether it reads it or not.
    named = [*(task.get(key) for key in (*_SPLIT_KEYS, "fewshot_split")), fewshot.get("split")]
    rows = datasets.DatasetDict(dict.fromkeys(filter(None, named), splits[needed[0]]) | splits)
    return {"custom_dataset": lambda **_: rows}


def read_split(path: Path) -> datasets.Dataset:
    """It has every column that any row has, as `datasets.load_dataset` would give it."""
    if not path.is_file():
        raise UserError(f"The task {path.parent.name} reads {path}, which does not exist. Add it.")
    rows = list(read_all_fields(path))
    if not any(rows):
        raise UserError(f"{path} is empty. Put one of the task's documents on each line.")
    names = dict.fromkeys(name for row in rows for name in row)
    return datasets.Dataset(pyarrow.table({name: _column(path, rows, name) for name in names}))


def _column(path: Path, rows: list[dict[str, Any]], name: str) -> pyarrow.Array:
    if lacking := [number for number, row in enumerate(rows, 1) if name not in row]:
        logger.warning(
            "%s: %d of %d documents have no %r, first number %d. The task sees None there.",
            *(path, len(lacking), len(rows), name, lacking[0]),
        )
    try:
        return pyarrow.array([row.get(name) for row in rows])
    except (pyarrow.ArrowException, OverflowError) as error:
        raise UserError(
            f"{path}: the values of {name!r} do not make one column ({str(error)[:200]}). "
            "Give it the same type in every document."
        ) from None
