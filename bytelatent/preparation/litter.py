"""Takes away what a preparation that has failed would leave behind."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from bytelatent.core.errors import UserError
from bytelatent.preparation.tasks import is_in_use

_BYTES_WORTH_KEEPING = 256e6  # Less is done again in seconds.


@contextmanager
def clearing_up_on_failure(work: Sequence[Path], others: Sequence[Path]) -> Iterator[None]:
    """`work` are our own folders. They go, unless they hold much that the next try can use.

    The folders above them and above the `others` go too, if they are new and are left empty.
    """
    above = {folder for path in (*work, *others) for folder in path.parents}
    new = sorted((folder for folder in above if not folder.exists()), reverse=True)
    try:
        yield
    except UserError as error:
        notes = [note for folder in work if (note := _remove_or_describe(folder))]
        for folder in new:
            with suppress(OSError):
                folder.rmdir()
        raise UserError("\n".join([str(error), *notes])) from None


def _remove_or_describe(folder: Path) -> str | None:
    with suppress(OSError):
        if is_in_use(folder):  # by another command
            return None
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        if size >= _BYTES_WORTH_KEEPING:
            return (
                f"{folder} keeps {size / 1e9:.1f} GB of finished work, from which the same "
                "command goes on. Delete it if you change the files or give up."
            )
        shutil.rmtree(folder)
    return None
