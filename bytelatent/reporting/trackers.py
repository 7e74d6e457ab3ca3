"""Copies a run folder's figures to TensorBoard and to Weights & Biases.

The folder stays the one source. A ledger for each tracker lists the rows that it has, so whichever
process comes next sends the rest: a resumed trainer, or an evaluation that outlived it.
"""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, Protocol

from filelock import FileLock, Timeout

from bytelatent.core.display import figure_name
from bytelatent.core.files import Row, read_rows, write_file
from bytelatent.core.run_folder import RunFolder

logger = logging.getLogger(__name__)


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


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < float("inf")


class Writer(Protocol):
    def write(self, entries: Iterable[Entry]) -> None: ...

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

    def send(self, entries: Iterable[Entry] = ()) -> None:
        """The first call that finds the tracker free sends all that it lacks."""
        with self._surviving():
            if self._writer is None:
                self._writer, entries = self._open(), self._lacking()
            if self._writer and (new := [e for e in entries if e.identity not in self._sent]):
                self._writer.write(new)
                self._sent.update(entry.identity for entry in new)
                with self._ledger.open("a") as ledger:
                    ledger.writelines(f"{entry.identity}\n" for entry in new)

    def finish(self) -> None:
        """Looks again after letting go, since a process that found it taken has left its rows."""
        with self._surviving():
            while self._writer or self._lacking():
                self.send(self._lacking())
                if self._writer is None:
                    return
                self._writer = None
                self._held.close()

    def _open(self) -> Writer | None:
        if not self._has_failed:
            with suppress(Timeout):
                lock = FileLock(f"{self._ledger}.lock", timeout=0, thread_local=False)
                self._held.enter_context(lock)
                writer = WRITERS[self._name](self._folder, self._config)
                self._held.callback(writer.close)
                return writer
        return None

    def _lacking(self) -> list[Entry]:
        if self._writer is None and self._has_failed:
            return []
        self._sent = set(self._ledger.read_text().splitlines() if self._ledger.exists() else ())
        entries = [*map(Entry.of_metrics, read_rows(self._folder.metrics))]
        entries += map(Entry.of_evaluation, read_rows(self._folder.evals))
        return [entry for entry in entries if entry.identity not in self._sent]

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # of the network, a login, or the tracker's library
            logger.warning("%s failed, and gets its rows at the next start: %s", self._name, error)
            self._writer, self._has_failed = None, True
            with suppress(Exception):
                self._held.close()
