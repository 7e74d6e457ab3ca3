"""The layout of a run folder."""

import re
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from bytelatent.core.errors import UserError
from bytelatent.system.display import format_figure
from bytelatent.system.files import Row, read_json, remove_unfinished, write_json, write_rows
from bytelatent.system.gpus import is_emulated
from bytelatent.system.long_tables import end_of_step, last_row, move_end, rows_from
from bytelatent.system.yaml_limits import check_yaml

JOB_RECORD = "job.json"  # beside a submitted job's logs
_SAVED = re.compile(rb" INFO Saved .*/(\d{10})$")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def at(cls, dump_dir: str | Path) -> "RunFolder":
        return cls(Path(dump_dir).expanduser().absolute())

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def environment(self) -> Path:
        return self.path / "environment.json"

    @property
    def attention(self) -> Path:
        """The kernels that `model.attn_impl=auto` has chosen."""
        return self.path / "attention.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def evals(self) -> Path:
        return self.path / "evals.jsonl"

    @property
    def samples(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def rollouts(self) -> Path:
        return self.path / "rollouts.jsonl"

    @property
    def probes(self) -> Path:
        return self.path / "probes.jsonl"

    @property
    def changes(self) -> Path:
        return self.path / "changes.jsonl"

    @property
    def branch_point(self) -> Path:
        """Where a branch left its parent."""
        return self.path / "branch.json"

    @property
    def parent_metrics(self) -> Path:
        """A branch's copy of the curve that led up to it."""
        return self.logs / "parent_metrics.jsonl"

    @property
    def positions(self) -> Path:
        """The folder of the data's position at some steps, from which any step can be read."""
        return self.logs / "positions"

    @property
    def restarts(self) -> Path:
        """A row for each crash since the run was last launched."""
        return self.logs / "restarts.jsonl"

    @property
    def step_under_way(self) -> Path:
        """With launcher.max_restarts, it holds that step's number. A crash leaves it behind."""
        return self.logs / ".step"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def entropy(self) -> Path:
        """The run that trains a BLT's entropy model."""
        return self.path / "entropy"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def profiling(self) -> Path:
        return self.path / "profiling"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def failures(self) -> Path:
        return self.logs / "failures.log"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def claim(self) -> Path:
        return self.path / ".claim"

    @property
    def planned_end(self) -> Path:
        """Exists if the last start ended at the last step, or at a stop in the config."""
        return self.logs / ".ended"

    @property
    def last_save(self) -> Path:
        """Holds the step of the newest checkpoint, and stays when the checkpoints are moved."""
        return self.logs / ".saved"

    @property
    def tables(self) -> list[Path]:
        """The JSONL files, whose rows are in order of step."""
        return [self.metrics, self.probes, self.evals, self.samples, self.rollouts, self.changes]

    @property
    def rewound(self) -> Path:
        """The folder that keeps the tables' rows of steps that were trained again."""
        return self.logs / "rewound"

    @property
    def is_in_use(self) -> bool:
        """By a run, by one that waits in a queue, or for the results of apps.eval."""
        marks = (self.environment, self.evals, self.claim, self.logs / JOB_RECORD)
        return any(mark.exists() for mark in marks)

    def check_same_kind_of_gpu(self) -> None:
        """What the emulated GPU leaves in weights and scores is noise, which must not join a real
        run's results, nor push its checkpoints out."""
        if not self.environment.exists():
            return
        was_emulated = b"(emulated)" in self.environment.read_bytes()
        if was_emulated != is_emulated():
            made_on = "the emulated GPU" if was_emulated else "real hardware"
            raise UserError(
                f"{self.path} holds a run on {made_on}, and emulated and real results do not mix. "
                "Give this one another name or dump_dir."
            )

    def note_save(self, step: int) -> None:
        self.logs.mkdir(exist_ok=True)
        write_json(self.last_save, step)

    def last_saved_step(self, search_log: bool = False) -> int:
        """0 if the run has never saved. Older runs show it only by their scores and their log."""
        if self.last_save.exists():
            return read_json(self.last_save)
        steps = [last_row(self.evals).get("step", 0)]
        if search_log and self.log_of(0).is_file():
            with self.log_of(0).open("rb") as log:
                steps += [int(saved[1]) for line in log if (saved := _SAVED.search(line))]
        return max(steps)

    def read_config(self) -> dict[str, Any]:
        """Not validated, so that any release's will do. Empty if there is none."""
        try:
            content = self.config.read_bytes() if self.config.exists() else b""
            check_yaml(content, self.config)
            values = yaml.safe_load(content)
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read {self.config}: {error}") from None
        return values if isinstance(values, dict) else {}

    def forget_last_end(self) -> None:
        for mark in (self.failures, self.planned_end):
            mark.unlink(missing_ok=True)

    def log_of(self, rank: int) -> Path:
        return self.logs / f"rank{rank}.log"

    def eval_logs(self, step: int) -> Path:
        return self.logs / "eval" / f"step{step}"

    def append_to_log(self, lines: Iterable[str]) -> None:
        """From a process other than the trainer."""
        with self.log_of(0).open("a", errors="backslashreplace") as file:
            file.write("".join(f"{time.strftime('%F %T')} {line}\n" for line in lines))

    def note_failure(self, rank: int, cause: str) -> None:
        """In order of time. One rank's failure brings on the others', so the first is the cause."""
        heading = f"==== rank {rank} on {socket.gethostname()}, {time.strftime('%F %T')}"
        with suppress(OSError), self.failures.open("a", errors="backslashreplace") as file:
            file.write(f"{heading}\n{cause.rstrip()}\n\n")

    def first_failure(self) -> str | None:
        """Its heading and its end, where a traceback names the error."""
        if not self.failures.exists():
            return None
        heading, *lines = self.failures.read_text().split("\n==== ")[0].strip().split("\n")
        return "\n".join([heading, *lines[-12:]])

    def describe_evaluation(self, step: int) -> Iterator[str]:
        """A line for each task."""
        rows = (row for row in rows_from(self.evals) if row["step"] == step)
        for task, figures in groupby(rows, key=lambda row: row["task"]):
            text = "  ".join(f"{row['metric']} {format_figure(row['value'])}" for row in figures)
            yield f"eval of step {step}  {task}  {text}"

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self._results_lock():
                pass
        except OSError as error:
            raise UserError(
                f"Cannot write the folder {self.path}: {error.strerror}. Choose another dump_dir."
            ) from None

    def rewind(self, step: int, keep_changes: bool = False) -> None:
        """Sets aside the rows of the steps after `step`, which are about to be trained again."""
        with self._results_lock():
            for table in self.tables:
                remove_unfinished(table)
                if table.exists() and not (keep_changes and table == self.changes):
                    move_end(table, end_of_step(table, step), self.rewound / table.name)

    def record(self, table: Path, rows: list[Row], identity: tuple[str, ...]) -> None:
        """Adds rows in order of step, replacing those that agree with one of them on `identity`."""
        if not rows:
            return
        with self._results_lock():
            merged = {tuple(map(row.get, identity)): row for row in [*rows_from(table), *rows]}
            write_rows(table, sorted(merged.values(), key=lambda row: row["step"]))

    def _results_lock(self) -> FileLock:
        """Evaluation jobs write beside the trainer and beside each other."""
        return FileLock(self.path / ".results.lock")
