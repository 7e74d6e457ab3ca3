"""Keeps what was compiled for the next start, which a requeue may put on another node."""

import logging
from pathlib import Path

import torch

from bytelatent.system.files import write_file
from bytelatent.train.loop import Callback, Loop

logger = logging.getLogger(__name__)


class CompileCache(Callback):
    """torch's own cache is in each node's /tmp. This one file only fills that."""

    def __init__(self, path: Path, writes: bool) -> None:
        self._path, self._is_due = path, writes

    def on_start(self, loop: Loop) -> None:
        try:
            if self._path.exists():
                torch.compiler.load_cache_artifacts(self._path.read_bytes())
        except Exception as error:  # a damaged pickle raises anything
            logger.warning("Compiling anew, since %s cannot be used: %s", self._path, error)

    def after_step(self, loop: Loop) -> None:
        if self._is_due and (artifacts := torch.compiler.save_cache_artifacts()):
            try:
                write_file(self._path, artifacts[0])
            except OSError as error:
                logger.warning("The next start will compile anew: %s", error)
        self._is_due = False
