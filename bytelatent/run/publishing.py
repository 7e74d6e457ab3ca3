"""Brings a run's trackers and its report up to date with its folder."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from bytelatent.reporting.trackers import WRITERS, Tracker
from bytelatent.run.report import Report
from bytelatent.system.ranks import is_main_process
from bytelatent.system.run_folder import RunFolder

logger = logging.getLogger(__name__)


def trackers_of(folder: RunFolder) -> list[Tracker]:
    config = folder.read_config()
    wanted = (name for name in WRITERS if config.get("logging", {}).get(name))
    return [Tracker(name, folder, config) for name in wanted]


def write_report(*folders: Path, metric: str | None = None) -> Path | None:
    """Of a run, or in their parent of several. Their results stand even if this fails."""
    try:
        return Report(*folders, metric=metric).save(
            RunFolder(Path(os.path.commonpath(folders))).report
        )
    except Exception as error:
        logger.warning("The report was not written: %s", error)
        return None


def publish(folder: RunFolder) -> None:
    """After results were added from outside the trainer."""
    if folder.config.exists() or folder.evals.exists():
        for tracker in trackers_of(folder):
            tracker.finish()
        write_report(folder.path)


def evaluate_and_publish(settle: Callable[[int], None], folder: RunFolder, step: int) -> None:
    try:
        settle(step)
    finally:
        if is_main_process():
            publish(folder)
