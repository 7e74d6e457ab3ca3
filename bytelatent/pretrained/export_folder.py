"""The hidden folder in which an export grows until it is whole."""

import logging
import re
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import FrameType

from safetensors import SafetensorError

from bytelatent.core.errors import UserError
from bytelatent.pretrained.hf.files import PEFT_SETTINGS
from bytelatent.system import locks

logger = logging.getLogger(__name__)

# This file tells an export from a user's folder. Its writer holds a lock on it while it lives.
UNFINISHED_MARK = ".unfinished-export"


@contextmanager
def writing_folder(out: Path) -> Iterator[Path]:
    """Yields a folder whose files become `out` if the block ends well. Otherwise nothing stays."""
    try:
        with _cleaning_up_when_terminated(), ExitStack() as cleanup:
            target = out.resolve()
            for folder in filter(Path.is_dir, (target.parent, target)):
                _remove_killed_exports(folder, target.name)
            _check_is_free(target)
            for parent in reversed(target.parents):
                if not parent.exists():
                    parent.mkdir(exist_ok=True)
                    cleanup.callback(_remove_if_empty, parent)

            # An empty folder is filled rather than replaced, since it may be a mount point.
            home = target if target.exists() else target.parent
            unfinished = home / f".{target.name}.{uuid.uuid4().hex[:8]}"
            unfinished.mkdir()
            cleanup.callback(shutil.rmtree, unfinished, ignore_errors=True)
            with locks.hold(unfinished / UNFINISHED_MARK) or nullcontext():
                yield unfinished
                _publish(unfinished, target)
            (target / UNFINISHED_MARK).unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write {out}: {error}. Choose another out=, or make room."
        ) from None


def _publish(unfinished: Path, out: Path) -> None:
    _check_is_free(out, unfinished)  # Somebody may have written there in the meantime.
    if not out.exists():
        unfinished.rename(out)
        return
    # Readers know a model by its config, so that comes last.
    names = {file.name for file in unfinished.iterdir()} - {UNFINISHED_MARK}
    with ExitStack() as undo:
        for name in sorted(names, key=lambda name: name in ("config.json", PEFT_SETTINGS)):
            (unfinished / name).rename(out / name)
            undo.callback((out / name).rename, unfinished / name)
        undo.pop_all()


def _check_is_free(out: Path, own: Path | None = None) -> None:
    if out.exists() and (not out.is_dir() or set(out.iterdir()) - {own}):
        raise UserError(f"{out} exists already. Choose another out=, or delete it first.")


def _remove_killed_exports(folder: Path, name: str) -> None:
    hidden_name = re.compile(rf"\.{re.escape(name)}\.[0-9a-f]{{8}}")
    for unfinished in folder.iterdir():
        if not hidden_name.fullmatch(unfinished.name):
            continue
        if unfinished.is_symlink() or not unfinished.is_dir():
            continue
        mark = unfinished / UNFINISHED_MARK
        if locks.is_held(mark):
            raise UserError(
                f"Another export is writing {name}, in {unfinished}. "
                "Wait for it, or choose another out=."
            )
        if mark.is_file() and (lock := locks.hold(mark)):
            lock.close()  # NFS cannot remove a folder that has an open file.
            logger.info("Removing %s, which an export left when it was killed.", unfinished)
            shutil.rmtree(unfinished)
        else:  # Without the mark, or without locks, there is no telling.
            logger.warning(
                "%s may be left from an export that was killed. If so, delete it.", unfinished
            )


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    """By default these signals end Python at once, and no `finally` runs."""

    def leave(number: int, frame: FrameType | None) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, leave)
                    restore.callback(signal.signal, number, signal.SIG_DFL)
        yield
