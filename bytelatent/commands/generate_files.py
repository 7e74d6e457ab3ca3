"""The files of apps.generate: prompts on its standard input, and the picture of `patches_out`."""

import io
import logging
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.reporting.patches import Patches
from bytelatent.system.files import replacing

logger = logging.getLogger(__name__)

# It stands in a picture's metadata, and tells ours from a user's.
_CREATOR = "bytelatent apps.generate"
_FORMATS_WITH_A_CREATOR = ("png", "svg", "pdf")


def read_input_as_text() -> None:
    """In UTF-8 under any locale, without a byte order mark, and with any system's line ends."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        with suppress(io.UnsupportedOperation):  # A program has begun to read it in its own way.
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)


def check_input(text: str, reads_bytes: bool) -> str:
    """Only a model of bytes can take what is not text. UTF-16 shows by its NULs."""
    if re.search("[\x00\udc80-\udcff]", text):
        if not reads_bytes:
            raise UserError("The standard input is not UTF-8 text. Save the prompt as UTF-8.")
        logger.warning("The standard input is not UTF-8 text, so the model gets its raw bytes.")
    return text


def picture_path(name: str) -> Path:
    """Refuses a file that cannot be written, or that is not an earlier picture of ours."""
    from matplotlib.backend_bases import FigureCanvasBase

    path = Path(name).expanduser().absolute()
    if not path.suffix and not path.is_dir():
        path = path.with_suffix(".png")  # as matplotlib does
    if not path.parent.is_dir():
        raise UserError(f"patches_out: there is no folder {path.parent}. Create it first.")
    if path.exists() and not (path.is_file() and _CREATOR.encode() in path.read_bytes()):
        raise UserError(f"{path} exists already. Choose another patches_out, or delete it first.")
    if _format_of(path) not in FigureCanvasBase.get_supported_filetypes():
        raise UserError(f"patches_out: {path.name} must end in .png, .svg or .pdf.")
    return path


def save_picture(patches: Patches, path: Path) -> None:
    kind = _format_of(path)
    options: dict[str, Any] = {"format": kind, "dpi": 120}
    if kind in _FORMATS_WITH_A_CREATOR:
        options["metadata"] = {"Creator": _CREATOR}
    try:
        with replacing(path.resolve()) as file:
            patches.figure().savefig(file, **options)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write {path}: {error}") from None


def _format_of(path: Path) -> str:
    return path.suffix.lower().lstrip(".")
