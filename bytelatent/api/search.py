"""Lets one of Hydra's sweeper plugins, such as Optuna's, choose a sweep's runs in turn."""

import copy
import logging
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict
from rich.console import Console

from bytelatent.api.launching import launch, train
from bytelatent.config.experiment_files import escaped
from bytelatent.config.hydra_session import hydra_session
from bytelatent.config.overrides import given_values
from bytelatent.config.schema import RunConfig
from bytelatent.config.sweeps import Sweep
from bytelatent.core.errors import UserError
from bytelatent.reporting.comparison import Comparison, is_lower_better
from bytelatent.reporting.logs import logging_to_console
from bytelatent.reporting.record import Record
from bytelatent.run.publishing import write_report
from bytelatent.run.status import job_states
from bytelatent.system.ranks import own_place
from bytelatent.system.run_folder import RunFolder

logger = logging.getLogger(__name__)

_DEFAULT_METRIC = "validation/loss"


def search(sweep: Sweep, hydra_overrides: Sequence[str] = ()) -> None:
    """The sampler has a fixed seed, so the same command goes on where it was stopped."""
    if own_place():
        raise UserError(
            "A search starts its own runs. Leave out torchrun or srun, and set launcher."
        )
    metric = sweep.composed.metric or _DEFAULT_METRIC
    config = _for_the_sweeper(sweep, metric)
    maximizes = config.hydra.sweeper.get("direction") == "maximize"
    trials = _Trials(sweep, metric, -math.inf if maximizes else math.inf, hydra_overrides)
    with hydra_session() as app, tempfile.TemporaryDirectory() as scratch:
        # The runs' own folder is known only once there is one, so the plugin's files move there.
        config.hydra.sweep.dir = escaped(scratch)
        context = HydraContext(app.config_loader, callbacks=None)  # type: ignore[arg-type]
        with patch.object(Plugins, "instantiate_launcher", return_value=trials):
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=print, config=config
            )
        sweeper.sweep(sweep.swept)
        for file in Path(scratch).iterdir():
            shutil.copy(file, next(iter(trials.values)).parent)

    with logging_to_console(Console(highlight=False)):
        scored = {folder: value for folder, value in trials.values.items() if math.isfinite(value)}
        if not scored:
            raise UserError("Every run of the search has diverged. Search among lower rates.")
        best = (max if maximizes else min)(scored, key=scored.__getitem__)
        logger.info("The best run is %s, with %s %.4f.", best, metric, scored[best])
        if page := write_report(*trials.values, metric=metric):
            logger.info("The search's report is %s", page)


def _for_the_sweeper(sweep: Sweep, metric: str) -> DictConfig:
    config = copy.deepcopy(sweep.composed)
    sweeper = config.hydra.sweeper
    with open_dict(config):
        if "params" in sweeper:
            sweeper.params = None  # They are among the sweep's arguments.
        if "seed" in sweeper.get("sampler", {}) and sweeper.sampler.seed is None:
            sweeper.sampler.seed = 0
        if "direction" in sweeper:
            sweeper.direction = _direction(sweep, sweeper.direction, metric)
    return config


def _direction(sweep: Sweep, configured: Any, metric: str) -> str:
    """The plugin's default is to minimize, which says nothing of what the user wants."""
    if OmegaConf.is_list(configured):
        raise UserError("A search has one metric, so hydra.sweeper.direction takes one word.")
    configured = getattr(configured, "name", configured)
    if configured == "maximize" or "hydra.sweeper.direction" in given_values(sweep.typed):
        return configured
    return "minimize" if is_lower_better(metric) else "maximize"


class _Trials(Launcher):
    """Trains each batch of the sweeper's choices where `launcher` says, and reads the results."""

    def __init__(
        self, sweep: Sweep, metric: str, worst: float, hydra_overrides: Sequence[str]
    ) -> None:
        """A run that diverges gets the value `worst`."""
        self._sweep, self._metric, self._worst = sweep, metric, worst
        self._hydra_overrides = hydra_overrides
        self.values: dict[Path, float] = {}

    def setup(self, **hydras_arguments: Any) -> None:
        """It has all that it needs."""

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        numbered = enumerate(job_overrides, initial_job_idx)
        configs = [self._sweep.run(choice, number) for number, choice in numbered]
        self._train(list({config.dump_dir: config for config in configs}.values()))
        results = []
        for choice, config in zip(job_overrides, configs, strict=True):
            folder = RunFolder.at(config.dump_dir)
            self.values[folder.path] = self._value_of(folder)
            result = JobReturn(overrides=choice, status=JobStatus.COMPLETED)
            result.return_value = self.values[folder.path]
            results.append(result)
        return results

    def _train(self, configs: Sequence[RunConfig]) -> None:
        left = [config for config in configs if not _has_diverged(RunFolder.at(config.dump_dir))]
        away = [config for config in left if config.launcher.name != "local"]
        for config, job in zip(away, launch(away), strict=True):
            with _allowing_divergence([config]):
                job.wait()
        local = [config for config in left if config not in away]
        for batch in [local] if self._hydra_overrides else [[config] for config in local]:
            with _allowing_divergence(batch):
                train(batch, self._hydra_overrides)

    def _value_of(self, folder: RunFolder) -> float:
        if _has_diverged(folder):
            return self._worst
        record = Record.of(folder.path.name, folder, job_states(folder))
        if record.state != "finished":
            raise UserError(f"The run {folder.path} is {record.state}, so the search stops here.")
        Comparison([record], self._metric)  # It names the nearest metric if this one is missing.
        return record.figures[self._metric]


def _has_diverged(folder: RunFolder) -> bool:
    return folder.config.exists() and job_states(folder)[0].state == "diverged"


@contextmanager
def _allowing_divergence(configs: Sequence[RunConfig]) -> Iterator[None]:
    """That is a result, whereas any other failure would repeat in the next run."""
    try:
        yield
    except UserError:
        if not any(_has_diverged(RunFolder.at(config.dump_dir)) for config in configs):
            raise
