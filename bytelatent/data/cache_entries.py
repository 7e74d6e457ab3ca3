"""What is worked out from users' files once, and kept in the cache."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from bytelatent.core.errors import UserError
from bytelatent.system.files import cache_dir

logger = logging.getLogger(__name__)

_READERS_VERSION = 2  # To be raised whenever some file comes to give other records.
_INPUTS_CHECKED_AT_ONCE = 4

# A file's size, and the time at which it was last written.
Stamp = tuple[int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


class CacheEntry:
    """A folder whose name follows the inputs' sizes and times, and the settings."""

    def __init__(self, kind: str, paths: Sequence[Path], settings: object) -> None:
        try:
            statuses = [path.stat() for path in paths]
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
        self.stamps = list(map(stamp_of, statuses))
        # Archives and `cp -p` can give other contents the same stamp, but never the same ctime.
        ctimes = [status.st_ctime_ns for status in statuses]
        resolved = [path.resolve() for path in paths]
        key = repr((_READERS_VERSION, resolved, self.stamps, ctimes, settings))
        self._folder = cache_dir(kind) / hashlib.sha256(key.encode()).hexdigest()[:32]
        self._inputs = paths

    def file(self, extension: str) -> Path:
        return self._folder / f"entry.{extension}"

    @property
    def is_built(self) -> bool:
        """And still whole, since clusters delete old files one by one."""
        try:
            sizes = json.loads(self.file("sizes").read_bytes())
            return all((self._folder / name).stat().st_size == sizes[name] for name in sizes)
        except (OSError, ValueError):
            return False

    def build(self, write: Callable[[], None]) -> None:
        """Unless another process has by now."""
        if self.is_built:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.file("lock")):
                if not self.is_built:
                    self._write_anew(write)
        except OSError as error:
            raise UserError(
                f"Cannot write what is read from {self._inputs[0]} into {self._folder.parent}: "
                f"{error.strerror}. Make room, or set BYTELATENT_CACHE to another folder."
            ) from None

    def _write_anew(self, write: Callable[[], None]) -> None:
        self._clear()  # of what a kill has left
        try:
            self._check_all_inputs()
            write()
            self._check_all_inputs()
            sizes = {path.name: path.stat().st_size for path in self._contents()}
            self.file("sizes").write_text(json.dumps(sizes))
        except BaseException:
            with suppress(OSError):
                self._clear()
            raise

    def _contents(self) -> list[Path]:
        """Less the lock, and the files that NFS keeps for those who still have them open."""
        paths = self._folder.iterdir()
        return [path for path in paths if "entry." in path.name and path != self.file("lock")]

    def _clear(self) -> None:
        for path in self._contents():
            path.unlink()

    def check_input(self, number: int) -> None:
        """Raises unless that file is as it was when this entry was named."""
        with self._reading_input(number):
            self._compare(number, self._inputs[number].stat())

    def _check_all_inputs(self) -> None:
        for number in range(len(self._inputs)):
            self.check_input(number)

    def check_some_inputs(self, turn: int) -> None:
        """All of them, or of many a share that moves on with each `turn`."""
        shares = -(-len(self._inputs) // _INPUTS_CHECKED_AT_ONCE)
        for number in range(turn % shares, len(self._inputs), shares):
            self.check_input(number)

    @contextmanager
    def open_input(self, number: int) -> Iterator[Callable[[int, int], bytes]]:
        """Gives a function of an offset and a size, which reads only what has not changed.

        The file is not kept open, since a corpus may have more files than a process may hold.
        Nor is it mapped, which would end the process with SIGBUS if the file were cut short.
        """

        def read(offset: int, size: int) -> bytes:
            content = os.pread(file, size, offset)
            self._compare(number, os.fstat(file))
            return content

        with self._reading_input(number):
            file = os.open(self._inputs[number], os.O_RDONLY)
            try:
                yield read
            finally:
                os.close(file)

    def read(self, extension: str, offset: int, size: int, rebuild: Callable[[], None]) -> bytes:
        """From one of the entry's own files, which are built again if they have been deleted."""
        path = f"{self._folder}/entry.{extension}"
        with suppress(OSError, EOFError):
            return _read_at(path, offset, size)
        logger.warning("The cache has lost %s, so %s is read again.", path, self._inputs[0])
        rebuild()
        try:
            return _read_at(path, offset, size)
        except (OSError, EOFError) as error:
            raise UserError(
                f"Cannot read {path} ({error}). Set BYTELATENT_CACHE to a folder that lasts, and "
                "run the command again."
            ) from None

    @contextmanager
    def _reading_input(self, number: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = self._inputs[number]
            remedy = (
                "Put it back, or name its new place in data.sources, and run the command again."
            )
            if path.is_relative_to(self._folder.parents[1]):  # as the embedded data does
                remedy = "It lay in the cache. Run the command again, which makes it anew."
            raise UserError(f"Cannot read {path} any more: {error.strerror}. {remedy}") from None

    def _compare(self, number: int, status: os.stat_result) -> None:
        if stamp_of(status) != self.stamps[number]:
            raise UserError(
                f"{self._inputs[number]} changed while it was being read. "
                "Run the command again once nothing is writing to it."
            )


def _read_at(path: str, offset: int, size: int) -> bytes:
    file = os.open(path, os.O_RDONLY)
    try:
        content = os.pread(file, size, offset)
    finally:
        os.close(file)
    if len(content) < size:
        raise EOFError("it is cut short")
    return content
