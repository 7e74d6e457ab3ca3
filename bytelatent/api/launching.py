"""`bl.launch`, and what `python -m apps.train` does with its configs."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import overload

from rich.console import Console

from bytelatent.api.job import Handle, Job, Unlaunched
from bytelatent.config.branches import find_branch_point
from bytelatent.config.compose import to_yaml
from bytelatent.config.hydra_session import config_errors
from bytelatent.config.layouts import arrange
from bytelatent.config.plugins import keep_plugins, load_run_plugins
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.launchers.azureml import write_job
from bytelatent.launchers.config import AzureLauncher, SlurmLauncher
from bytelatent.launchers.hydra_launchers import HydraLauncher
from bytelatent.launchers.local import BackgroundProcess
from bytelatent.launchers.restarts import forget_restarts, restart_command
from bytelatent.launchers.side_jobs import side_request
from bytelatent.launchers.slurm import Request, check_log_folder
from bytelatent.launchers.slurm_jobs import SlurmJob
from bytelatent.launchers.snapshot import snapshot
from bytelatent.launchers.tasks import failing_hard, run_task
from bytelatent.reporting.logs import logging_to_console
from bytelatent.run.fetching import fetch_for
from bytelatent.run.preflight import Preflight, check_own_tasks, preflight
from bytelatent.run.process import command_for, train_here, train_locally
from bytelatent.run.publishing import write_report
from bytelatent.run.status import claiming, is_being_written, is_finished, training_job
from bytelatent.system.display import last_lines
from bytelatent.system.ranks import is_main_process, own_place
from bytelatent.system.run_folder import RunFolder
from bytelatent.system.silence import breaking_silence

logger = logging.getLogger(__name__)


@overload
def launch(configs: RunConfig) -> Job: ...
@overload
def launch(configs: Sequence[RunConfig]) -> list[Job]: ...
def launch(configs: RunConfig | Sequence[RunConfig]) -> Job | list[Job]:
    """Sends a run, or a sweep's runs, where `launcher` says, and returns at once.

    All are checked before any starts. Those that are finished or have a job are left alone.
    """
    if isinstance(configs, RunConfig):
        return launch([configs])[0]
    with logging_to_console(Console(highlight=False)):
        _check(configs)
        handles = _needing_no_job(configs)
        left = [config for config in configs if config.dump_dir not in handles]
        handles |= _send_away(left) | _start_in_background(_going_to("local", left))
    return [Job(config, handles[config.dump_dir]) for config in configs]


def train(configs: Sequence[RunConfig], hydra_overrides: Sequence[str] = ()) -> None:
    """The same for a command, which stays for its local runs."""
    with logging_to_console(Console(highlight=False), is_main_process()):
        if place := own_place():
            _check(configs, place.ranks)
            with failing_hard():
                for config in configs:
                    train_here(config)
        elif hydra_overrides:
            _hand_to_hydra(configs, HydraLauncher(hydra_overrides))
        else:
            checked = _check(configs)
            is_one_local_run = len(configs) == 1 and configs[0].launcher.name == "local"
            if is_one_local_run and configs[0].launcher.ranks == 1:
                with breaking_silence("indexing the data"):
                    checked[0].index_texts()
            settled = {} if is_one_local_run else _needing_no_job(configs)
            left = [config for config in configs if config.dump_dir not in settled]
            _send_away(left)
            local = _going_to("local", left)
            # A sweep's later runs wait for the earlier ones, and its files may change meanwhile.
            copies = [None if is_one_local_run else keep_plugins(config) for config in local]
            for config in [] if is_one_local_run else local:
                _keep_branch_point(config)
            for config, plugins in zip(local, copies, strict=True):
                train_locally(config, plugins)
            swept = [RunFolder.at(config.dump_dir).path for config in _going_to("local", configs)]
            if len(swept) > 1 and (page := write_report(*swept)):
                logger.info("The sweep's report is %s", page)


def _going_to(launcher: str, configs: Sequence[RunConfig]) -> list[RunConfig]:
    return [config for config in configs if config.launcher.name == launcher]


@breaking_silence("checking the config, and fetching what it names")
def _check(configs: Sequence[RunConfig], ranks: int | None = None) -> list[Preflight]:
    """With `ranks`, something else has launched the job, or will."""
    folders = [RunFolder.at(config.dump_dir).path.resolve() for config in configs]
    if shared := [folder for folder in folders if folders.count(folder) > 1]:
        raise UserError(f"Two runs would write {shared[0]}. Give each its own name or dump_dir.")
    accepted: list[Request] = []
    checked = []
    for config in configs:
        launcher = None if ranks else config.launcher
        if isinstance(launcher, AzureLauncher):  # whose files are not here
            load_run_plugins(config.plugins, config.dump_dir)
            arrange(config, launcher.ranks)
            continue
        checked.append(preflight(config, ranks or config.launcher.ranks))
        if isinstance(launcher, SlurmLauncher):
            check_own_tasks(config)
            check_log_folder(RunFolder.at(config.dump_dir).path)
            requests = [Request(launcher, "check")]
            if config.async_eval_gpus and config.eval.enabled:
                minutes = config.eval.timeout_minutes
                requests.append(side_request(launcher, "check", config.async_eval_gpus, minutes))
            for request in (each for each in requests if each not in accepted):
                request.check()
                accepted.append(request)
    return checked


def _needing_no_job(configs: Sequence[RunConfig]) -> dict[str, Handle]:
    handles: dict[str, Handle] = {}
    for config in configs:
        folder = RunFolder.at(config.dump_dir)
        if job := training_job(folder):
            logger.info("%s already has the job %s (%s).", folder.path, job.id, job.state)
            handles[config.dump_dir] = job
        elif (is_running := is_being_written(folder)) or is_finished(config):
            logger.info("%s is %s.", folder.path, "running" if is_running else "finished")
            handles[config.dump_dir] = Unlaunched(folder)
    return handles


def _send_away(configs: Sequence[RunConfig]) -> dict[str, Handle]:
    """Those of the runs that do not stay on this machine."""
    handles: dict[str, Handle] = {}
    arrays = defaultdict(list)
    fetch_for(_going_to("slurm", configs))
    for config in configs:
        folder, launcher = RunFolder.at(config.dump_dir), config.launcher
        if isinstance(launcher, SlurmLauncher):
            arrays[launcher.model_dump_json()].append(config)
        elif isinstance(launcher, AzureLauncher):
            folder.create()
            files = _files_for_azureml(config)
            file = write_job(launcher, config.name, config.dump_dir, files, folder.path)
            logger.info("Submit the job with:\n%s", file.command)
            handles[config.dump_dir] = file
    for members in arrays.values():
        handles |= _submit(members)
    return handles


def _files_for_azureml(config: RunConfig) -> dict[str, bytes]:
    """They travel with the code, in whose folder the job starts."""
    plugins = load_run_plugins(config.plugins, config.dump_dir)
    sources = {str(plugin.record.copy_in(Path())): plugin.source for plugin in plugins}
    travelling = config.model_copy(update={"plugins": list(sources)})
    return {"run.yaml": to_yaml(travelling).encode(), **sources}


def _submit(configs: Sequence[RunConfig]) -> dict[str, Handle]:
    for config in configs:
        _warn_of_an_early_end(RunFolder.at(config.dump_dir))
    launcher, folders = configs[0].launcher, _prepare_folders(configs)
    assert isinstance(launcher, SlurmLauncher)
    home = _home_of(folders)
    functions = [partial(run_task, _training_of(config)) for config in configs]
    code = str(snapshot(home / "code"))
    request = Request(launcher, configs[0].name, after_a_crash=restart_command(launcher, folders))
    jobs = request.submit(home / "logs/slurm", functions, code)
    for job, folder in zip(jobs, folders, strict=True):
        job.record(folder.logs)
        logger.info("Submitted job %s for %s\n  log: %s", job.id, folder.path, job.log)
    return {config.dump_dir: job for config, job in zip(configs, jobs, strict=True)}


def _warn_of_an_early_end(folder: RunFolder) -> None:
    """A job that fails just leaves the queue, and its successor would fail as quietly."""
    job = SlurmJob.last(folder.logs)
    if job and not folder.planned_end.exists():
        logger.warning(
            "Job %s of %s ended before the run did. Its log is %s\n%s",
            *(job.id, folder.path, job.log, folder.first_failure() or last_lines(job.log)),
        )


def _start_in_background(configs: Sequence[RunConfig]) -> dict[str, Handle]:
    """One process, which trains them in turn."""
    if not configs:
        return {}
    folders = _prepare_folders(configs)
    runs = [(config, keep_plugins(config)) for config in configs]
    command = command_for(runs, folders[0].logs / "launched.json")
    with claiming(folders) as claims:
        process = BackgroundProcess.start(command, folders[0].logs / "local.log", claims)
    logger.info("Started process %s\n  log: %s", process.id, process.log)
    return {config.dump_dir: process for config in configs}


def _hand_to_hydra(configs: Sequence[RunConfig], launcher: HydraLauncher) -> None:
    if others := [config.launcher.name for config in configs if config.launcher.name != "local"]:
        raise UserError(f"launcher={others[0]} and hydra/launcher both launch. Keep one of them.")
    if any(config.launcher.max_restarts for config in configs):
        raise UserError("Hydra's launchers do not restart a crashed run. Use launcher=slurm.")
    with config_errors():
        ranks = launcher.count_ranks()
    _check(configs, ranks)
    settled = _needing_no_job(configs)
    if left := [config for config in configs if config.dump_dir not in settled]:
        fetch_for(left)
        functions = [_training_of(config) for config in left]
        with claiming(folders := _prepare_folders(left)):
            launcher.run(functions, left[0].name, _home_of(folders))


def _training_of(config: RunConfig) -> Callable[[], None]:
    return partial(train_here, config, keep_plugins(config))


def _prepare_folders(configs: Sequence[RunConfig]) -> list[RunFolder]:
    folders = [RunFolder.at(config.dump_dir) for config in configs]
    for config, folder in zip(configs, folders, strict=True):
        folder.create()
        folder.logs.mkdir(exist_ok=True)
        folder.forget_last_end()
        forget_restarts(folder)
        _keep_branch_point(config)
    return folders


def _keep_branch_point(config: RunConfig) -> None:
    """While a branch waits for its turn, its parent may prune that checkpoint."""
    if point := find_branch_point(config.branch_from, config.dump_dir):
        point.keep_in(RunFolder.at(config.dump_dir))


def _home_of(folders: Sequence[RunFolder]) -> Path:
    """Where runs that are launched together keep their code and their jobs' output."""
    parents = {folder.path.parent for folder in folders}
    return parents.pop() if len(parents) == 1 < len(folders) else folders[0].path
