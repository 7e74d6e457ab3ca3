"""Downloads what a job will need before it is submitted. Compute nodes often have no network."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence

from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.config.schema import RunConfig
from bytelatent.core.hub import is_hub_name
from bytelatent.core.run_folder import RunFolder
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.task_files import has_only_embedded_tasks
from bytelatent.objectives.config import Online
from bytelatent.pretrained.locate import locate

logger = logging.getLogger(__name__)

_HUB_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")


def fetch_for(configs: Sequence[RunConfig]) -> None:
    """Models and tasks' data. Checking a config has fetched its tokenizer and its sources."""
    paths = dict.fromkeys(path for config in configs for path in _models_of(config))
    for path in paths:
        if is_hub_name(path):
            logger.info("Fetching %s for the job.", path)
        locate(path).files()  # An adapter in a folder may have its base on the hub.

    evaluations: list[EvalConfig] = []
    for config in configs:
        needs_rows = config.eval.enabled and not has_only_embedded_tasks(config.eval)
        if needs_rows and config.eval not in evaluations:
            evaluations.append(config.eval)
    for evaluation in evaluations:
        from bytelatent.evaluation.tasks import fetch_tasks  # It takes seconds to import.

        logger.info("Loading the evaluation's tasks, so that the job finds their data.")
        fetch_tasks(evaluation)

    for config in configs:
        _warn_of_another_cache(config.launcher.env)


def _models_of(config: RunConfig) -> Iterator[str]:
    """A run that resumes has most of them in its checkpoint, and they may be gone by now."""
    paths = []
    if isinstance(config.objective, Online):
        paths.append(config.objective.reward.model)
    if not CheckpointStore(RunFolder.at(config.dump_dir).checkpoints).steps():
        paths += [config.init_from, config.lora.load, config.patching.entropy_model]
    yield from filter(None, paths)


def _warn_of_another_cache(job_variables: Mapping[str, str]) -> None:
    for name in _HUB_CACHES:
        if name in job_variables and job_variables[name] != os.environ.get(name):
            logger.warning(
                "launcher.env sets %s for the job alone, so it will not find what is fetched "
                "here. If its nodes have no network, export the same %s before you submit.",
                *(name, name),
            )
