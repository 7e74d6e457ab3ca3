"""The batch source of fine-tuning."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bytelatent.core.batch import Batch
from bytelatent.core.errors import UserError
from bytelatent.data.config import DataConfig
from bytelatent.data.examples.example import Example
from bytelatent.data.examples.plan import Plan

logger = logging.getLogger(__name__)

# Row id -> its examples.
Rows = Mapping[int, list[Example]]

_MISREAD_BY_EARLIER_RELEASE = (
    "\nIf the files and settings are as they were, the earlier release that saved the checkpoint "
    "misread some of the records. --preview shows how they are read now."
)


@dataclass(frozen=True)
class Collator:
    config: DataConfig
    pieces: int = 1
    """Into which the layout cuts each row."""
    is_uniform: bool = False
    """A pipeline needs one shape for all microbatches of an update."""
    shortest: int = 1
    """Shorter microbatches are padded to this length."""
    always_has_segments: bool = False
    """Even where each row holds one example, for which a plain causal mask would do."""

    def __call__(self, rows: Rows) -> list[Batch]:
        """Rows of like length share a microbatch, so that little of it is padding."""
        lengths = {id_: sum(map(len, examples)) for id_, examples in rows.items()}
        order, size = sorted(rows, key=lambda id_: -lengths[id_]), self.config.batch_size
        batches = []
        for start in range(0, len(order), size):
            longest = lengths[order[0 if self.is_uniform else start]]
            members = {id_: rows[id_] for id_ in order[start : start + size]}
            length = self._padded(max(longest, self.shortest))
            batches.append(to_batch(members, length, self.always_has_segments))
        return batches

    def _padded(self, length: int) -> int:
        config = self.config
        multiple = math.lcm(config.pad_to_multiple, self.pieces)
        padded = config.seq_len if config.packing else -(-length // multiple) * multiple
        return min(padded, config.seq_len) if length <= config.seq_len else padded


def to_batch(rows: Rows, length: int, with_segments: bool = False) -> Batch:
    """Padding comes last, where causality hides it."""
    everything = [example for examples in rows.values() for example in examples]
    kinds: dict[str, Any] = dict.fromkeys(
        ("token", "target", "branch", "position", "segment"), "i8"
    )
    kinds |= {"weight": "f4"} | {name: each.dtype for name, each in everything[0].extras.items()}
    arrays = {name: np.zeros((len(rows), length), kind) for name, kind in kinds.items()}
    for row, examples in enumerate(rows.values()):
        start = 0
        for number, example in enumerate(examples, 1):
            values: dict[str, Any] = {name: example.cells[name] for name in ("token", "branch")}
            values |= {"target": example.cells["target"].clip(0), "weight": example.is_scored}
            values |= {"position": example.positions, "segment": number, **example.extras}
            for name, value in values.items():
                arrays[name][row, start : start + len(example)] = value
            start += len(example)
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    segments, branches = tensors.pop("segment"), tensors.pop("branch")
    has_branches = bool(branches.any())
    has_segments = with_segments or has_branches or len(everything) > len(rows)
    return Batch(
        tokens=tensors.pop("token"),
        targets=tensors.pop("target"),
        loss_weights=tensors.pop("weight"),
        positions=tensors.pop("position"),
        row_ids=torch.tensor(list(rows)),
        segment_ids=segments if has_segments else None,
        branch_ids=branches if has_branches else None,
        extras=tensors,
        lengths=(segments > 0).sum(1),
    )


class Cursor:
    """The rows of a plan that all ranks together have taken."""

    def __init__(
        self, plan: Plan, saved: Mapping[str, Any] | None, accepts_changes: bool = False
    ) -> None:
        self.plan, self.rows = plan, saved["rows"] if saved else 0
        self._examples = _examples_taken(plan, saved) if saved else Counter[str]()
        if saved and not _has_same_examples(plan, saved):
            misreading = "" if "contents" in saved else _MISREAD_BY_EARLIER_RELEASE
            if not accepts_changes:
                raise UserError(
                    "The examples have changed since the checkpoint was saved. Restore their "
                    "files, start a run with a new name, or add resume.accept_changes=true to go "
                    f"on with a new epoch of them.{misreading}"
                )
            self.rows = -(-self.rows // saved["rows_per_epoch"]) * len(plan)
            logger.warning("The examples have changed, so a new epoch begins.%s", misreading)

    def take(self, count: int) -> range:
        for examples in self.plan.sources.values():
            examples.store.check_files(turn=self.rows // count)
        taken, self.rows = range(self.rows, self.rows + count), self.rows + count
        self._examples.update(name for row in taken for name, _ in self.plan.keys_of(row))
        return taken

    def state(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "examples": dict(self._examples),
            "fingerprint": self.plan.fingerprint,
            "rows_per_epoch": len(self.plan),
            "contents": self.plan.contents,
            "records_digests": self.plan.records_digests,
            "first_names": self.plan.first_names,
        }

    def statistics(self) -> dict[str, float]:
        passes = {
            f"passes/{name}": self._examples[name] / len(examples.numbers)
            for name, examples in self.plan.sources.items()
        }
        return {"epoch": self.rows / len(self.plan), "examples": self._examples.total(), **passes}


def _has_same_examples(plan: Plan, saved: Mapping[str, Any]) -> bool:
    records = saved.get("records_digests", plan.records_digests)
    return saved["fingerprint"] == plan.fingerprint and records == plan.records_digests


def _examples_taken(plan: Plan, saved: Mapping[str, Any]) -> Counter[str]:
    """By source, under the names that they have now."""
    names_now = {plan.first_name(name): name for name in plan.sources}
    taken = Counter[str]()
    for name, count in saved["examples"].items():
        taken[names_now.get(saved.get("first_names", {}).get(name, name), name)] += count
    return taken


@dataclass(frozen=True)
class PlannedRows:
    cursor: Cursor
    collate: Collator
    rank: int = 0
    ranks: int = 1

    def next_update(self) -> list[Batch]:
        mine = self.cursor.take(self.collate.config.rows_per_update)[self.rank :: self.ranks]
        return self.collate({row: self.cursor.plan.examples_of(row) for row in mine})

    def state(self) -> dict[str, Any]:
        return self.cursor.state()

    def statistics(self) -> dict[str, float]:
        return {name: value * (self.rank == 0) for name, value in self.cursor.statistics().items()}

    def close(self) -> None:
        """It holds nothing open."""
