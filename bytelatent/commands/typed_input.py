"""Prompts on the standard input of apps.generate."""

import io
import logging
import re
import sys
from contextlib import suppress

from bytelatent.core.errors import UserError

logger = logging.getLogger(__name__)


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
