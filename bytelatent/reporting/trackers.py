"""Copies a run folder's figures to TensorBoard and to Weights & Biases.

The folder stays the one source. A ledger for each tracker lists the rows that it has, so whichever
process comes next sends the rest: a resumed trainer, or an evaluation that outlived it.
"""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple, Protocol

from filelock import FileLock, Timeout

from bytelatent.system.display import figure_name
from bytelatent.system.files import Row, write_file
from bytelatent.system.long_tables import rows_backwards, rows_from
from bytelatent.system.run_folder import RunFolder

logger = logging.getLogger(__name__)

_ENTRIES_AT_A_TIME = 1000


class Entry(NamedTuple):
    identity: str
    """A step that is trained again is sent again only if it came out differently."""
    step: int
    figures: dict[str, float]

    @classmethod
    def of_metrics(cls, row: Row) -> "Entry":
        numbers = {key: x for key, x in row.items() if key != "step" and _is_finite(x)}
        return cls(repr((row["step"], numbers.get("loss"))), row["step"], numbers)

    @classmethod
    def of_evaluation(cls, row: Row) -> "Entry":
        figures = {f"eval/{figure_name(row)}": row["value"]} if _is_finite(row["value"]) else {}
        return cls(ascii((row["step"], figures)), row["step"], figures)


def _step_of(identity: str) -> int:
    return int(identity.lstrip("(").partition(",")[0])


def _is_of_training(identity: str) -> bool:
    return "{" not in identity


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < float("inf")


class Writer(Protocol):
    def write(self, entries: Iterable[Entry]) -> None: ...

    def hide_from(self, step: int) -> None:
        """What it has of this step and of later ones is out of date."""

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, folder: RunFolder, config: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder.tensorboard))

    def write(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            for name, value in entry.figures.items():
                self._writer.add_scalar(name, value, entry.step)
        self._writer.flush()

    def hide_from(self, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        # This is the mark that `purge_step` writes. TensorBoard passes over a run's first one.
        mark = Event(step=step, session_log=SessionLog(status=SessionLog.START))
        for _ in range(2):
            self._writer._get_file_writer().add_event(mark)

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, folder: RunFolder, config: Mapping[str, Any]) -> None:
        import wandb

        if not (identity := folder.logs / "wandb_id").exists():
            write_file(identity, uuid.uuid4().hex[:16])
        # A launcher's variables may hold secrets.
        shown = {**config, "launcher": config["launcher"] | {"env": None}}
        self._run = wandb.init(
            **config["logging"]["wandb"]
            | {"name": config["logging"]["wandb"]["name"] or folder.path.name},
            id=identity.read_text().strip(),
            resume="allow",
            reinit="create_new",
            dir=folder.path,
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.config.update(shown, allow_val_change=True)
        # Its own counter cannot go back, as a late evaluation's step does.
        self._run.define_metric("*", step_metric="step")

    def write(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._run.log({"step": entry.step, **entry.figures})

    def hide_from(self, step: int) -> None:
        """Its history cannot be taken back, so it shows both values of such a step."""

    def close(self) -> None:
        self._run.finish()


WRITERS: dict[str, Callable[[RunFolder, Mapping[str, Any]], Writer]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
}


class Tracker:
    """One process at a time has it open. Its failures never stop a run."""

    def __init__(self, name: str, folder: RunFolder, config: Mapping[str, Any]) -> None:
        self._name, self._folder, self._config = name, folder, config
        self._ledger = folder.logs / f".sent-to-{name}"
        self._held, self._has_failed = ExitStack(), False
        self._writer: Writer | None = None
        self._sent: set[str] = set()
        self._newest_step = 0  # of the metrics that were sent

    def send(self, entries: Iterable[Entry] = ()) -> None:
        """The first call that finds the tracker free sends all that it lacks."""
        with self._surviving():
            if self._writer is None:
                self._writer = self._open()
                entries = self._lacking()
            if self._writer:
                self._write(self._writer, iter(entries))

    def finish(self) -> None:
        """Looks again after letting go, since a process that found it taken has left its rows."""
        with self._surviving():
            while self._writer or any(self._lacking()):
                self.send(self._lacking())
                if self._writer is None:
                    return
                self._writer = None
                self._held.close()

    def _write(self, writer: Writer, entries: Iterator[Entry]) -> None:
        unsent = (entry for entry in entries if entry.identity not in self._sent)
        while batch := list(islice(unsent, _ENTRIES_AT_A_TIME)):
            steps = [entry.step for entry in batch if _is_of_training(entry.identity)]
            if steps and steps[0] <= self._newest_step:  # It came out differently this time.
                writer.hide_from(steps[0])
                self._sent = {each for each in self._sent if _step_of(each) < steps[0]}
                write_file(self._ledger, "".join(f"{each}\n" for each in self._sent))
            writer.write(batch)
            self._sent.update(entry.identity for entry in batch)
            self._newest_step = steps[-1] if steps else self._newest_step
            with self._ledger.open("a") as ledger:
                ledger.writelines(f"{entry.identity}\n" for entry in batch)

    def _open(self) -> Writer | None:
        if not self._has_failed:
            with suppress(Timeout):
                lock = FileLock(f"{self._ledger}.lock", timeout=0, thread_local=False)
                self._held.enter_context(lock)
                writer = WRITERS[self._name](self._folder, self._config)
                self._held.callback(writer.close)
                return writer
        return None

    def _lacking(self) -> Iterator[Entry]:
        if self._writer is None and self._has_failed:
            return
        ledger = self._ledger.read_text() if self._ledger.exists() else ""
        self._sent = {line for line in ledger.splitlines() if line.endswith(")")}
        self._newest_step = max(map(_step_of, filter(_is_of_training, self._sent)), default=0)

        # Metrics are sent in order, so only those after the last that it has are read.
        rows = rows_backwards(self._folder.metrics)
        offset = next((end for row, end in rows if Entry.of_metrics(row).identity in self._sent), 0)
        yield from map(Entry.of_metrics, rows_from(self._folder.metrics, offset))
        evaluations = map(Entry.of_evaluation, rows_from(self._folder.evals))
        yield from (entry for entry in evaluations if entry.identity not in self._sent)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # of the network, a login, or the tracker's library
            logger.warning("%s failed, and gets its rows at the next start: %s", self._name, error)
            self._writer, self._has_failed = None, True
            with suppress(Exception):
                self._held.close()
