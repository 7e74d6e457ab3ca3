"""What is worked out from users' files once, and kept in the cache."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from bytelatent.core.errors import UserError
from bytelatent.core.files import cache_dir


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class CacheEntry:
    """Files under a name that follows the inputs' sizes and times. Its JSON is written last."""

    def __init__(self, kind: str, paths: Sequence[Path], settings: object) -> None:
        try:
            self.stamps = [stamp_of(path.stat()) for path in paths]
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
        key = repr(([path.resolve() for path in paths], self.stamps, settings))
        self._stem = cache_dir(kind) / hashlib.sha256(key.encode()).hexdigest()[:32]
        self._input = paths[0]

    def file(self, extension: str) -> Path:
        return self._stem.with_suffix(f".{extension}")

    @property
    def is_built(self) -> bool:
        return self.file("json").exists()

    def build(self, write: Callable[[], None]) -> None:
        """Unless another process has by now."""
        try:
            with FileLock(self.file("lock")):
                if not self.is_built:
                    for draft in self._stem.parent.glob(f".{self._stem.name}.*"):  # a kill's
                        draft.unlink()
                    write()
        except OSError as error:
            raise UserError(
                f"Cannot write what is read from {self._input} into {self._stem.parent}: "
                f"{error.strerror}. Make room, or set BYTELATENT_CACHE to another folder."
            ) from None
