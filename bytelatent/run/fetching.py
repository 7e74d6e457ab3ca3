"""Downloads what a job will need before it is submitted. Compute nodes often have no network."""

import logging
import os
import re
from collections.abc import Iterator, Sequence

from bytelatent.checkpoint.store import Origin
from bytelatent.config.branches import find_resumed_checkpoint
from bytelatent.config.schema import RunConfig
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.task_files import has_only_embedded_tasks
from bytelatent.launchers.config import Launcher, SlurmLauncher
from bytelatent.pretrained.locate import locate
from bytelatent.system.hub import is_hub_name

logger = logging.getLogger(__name__)

_HUB_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")


def fetch_for(configs: Sequence[RunConfig]) -> None:
    """Models and tasks' data. Checking a config has fetched its tokenizer and its sources."""
    models: list[str] = []
    evaluations: list[EvalConfig] = []
    warned: set[str] = set()
    for config in configs:
        if (variable := _other_cache(config.launcher)) is None:
            models += _models_of(config)
            needs_rows = config.eval.enabled and not has_only_embedded_tasks(config.eval)
            if needs_rows and config.eval not in evaluations:
                evaluations.append(config.eval)
        elif variable not in warned:
            warned.add(variable)
            logger.warning(
                "The launcher sets %s for the job alone, so nothing is downloaded for it here. "
                "If its nodes have no network, export %s in your shell instead.",
                *(variable, variable),
            )

    for path in dict.fromkeys(models):
        fetch_model(path)
    for evaluation in evaluations:
        from bytelatent.evaluation.tasks import fetch_tasks  # It takes seconds to import.

        logger.info("Loading the evaluation's tasks, so that the job finds their data.")
        fetch_tasks(evaluation)


def fetch_model(path: str) -> None:
    """A folder may need the hub too, for the base of its adapters."""
    if is_hub_name(path):
        logger.info("Fetching %s for the job.", path)
    stored = locate(path)
    stored.files()
    if stored.manifest:
        for base in _on_the_hub(stored.manifest.base):
            fetch_model(base)


def _models_of(config: RunConfig) -> Iterator[str]:
    resumed = find_resumed_checkpoint(config.branch_from, config.dump_dir)
    for _, section in config.named_sections():
        yield from section.models_to_read(is_resumed=resumed is not None)
    if resumed:
        # It needs only the weights that its checkpoints lack. It may have begun on another cluster.
        yield from _on_the_hub(resumed.manifest.base, resumed.manifest.reference)
    elif config.init_from:
        # A reference of its own was fetched when the config was checked, to take its hash.
        yield config.init_from


def _on_the_hub(*origins: Origin | None) -> Iterator[str]:
    for origin in origins:
        if origin and origin.path and is_hub_name(origin.path):
            yield origin.path


def _other_cache(launcher: Launcher) -> str | None:
    """The variable by which the job has another cache of the hub than this process."""
    setup = "\n".join(launcher.setup) if isinstance(launcher, SlurmLauncher) else ""
    for name in _HUB_CACHES:
        value = launcher.env.get(name)
        if value is None and (line := re.search(rf"\b{name}=(\S+)", setup)):
            value = os.path.expanduser(os.path.expandvars(line[1].strip("'\"")))
        if value not in (None, os.environ.get(name)):
            return name
    return None
