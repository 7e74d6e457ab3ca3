"""Hands runs to one of Hydra's own launchers, such as hydra/launcher=submitit_slurm."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

from bytelatent.core.errors import UserError
from bytelatent.launchers.environment import outside_this_job
from bytelatent.launchers.slurm import check_installed
from bytelatent.launchers.snapshot import snapshot
from bytelatent.launchers.tasks import run_task
from bytelatent.system.host import HYDRA_VERSION


@dataclass(frozen=True)
class HydraLauncher:
    overrides: Sequence[str]
    """Those that begin with `hydra`."""

    def settings(self) -> DictConfig:
        with hydra.initialize(None, version_base=HYDRA_VERSION):
            return hydra.compose(
                None, list(self.overrides), return_hydra_config=True
            ).hydra.launcher

    def count_ranks(self) -> int:
        settings = self.settings()
        if settings._target_.endswith("SlurmLauncher"):
            check_installed()
        return settings.get("nodes", 1) * settings.get("tasks_per_node", 1)

    def run(self, functions: Sequence[Callable[[], None]], name: str, folder: Path) -> None:
        """Waits for the jobs, as Hydra does. Its sweep is over their numbers."""
        from submitit.core.utils import FailedJobError, UncompletedJobError

        if "submitit" in self.settings()._target_:
            functions = [partial(run_task, function) for function in functions]
        logs = json.dumps(str(folder / "logs/hydra").replace("${", "\\${"), ensure_ascii=False)
        overrides = [f"hydra.sweep.dir={logs}", "hydra/job_logging=none", *self.overrides]
        paths = filter(None, [str(snapshot(folder / "code")), os.environ.get("PYTHONPATH")])
        variables = dict.fromkeys(("PYTHONSAFEPATH", "SLURM_KILL_BAD_EXIT"), "1")
        variables["PYTHONPATH"] = os.pathsep.join(paths)
        try:
            with (
                hydra.initialize(None, name, version_base=HYDRA_VERSION),
                outside_this_job(variables),
            ):
                app: Any = GlobalHydra.instance().hydra
                numbers = f"+number=range({len(functions)})"
                app.multirun(None, partial(_call_nth, functions), [*overrides, numbers])
        except (FailedJobError, UncompletedJobError) as error:
            first_line = str(error).partition("\n")[0]
            raise UserError(f"{first_line}\nThe jobs' logs are in {folder}/logs/hydra.") from None


def _call_nth(functions: Sequence[Callable[[], None]], job: DictConfig) -> None:
    functions[job.number]()
