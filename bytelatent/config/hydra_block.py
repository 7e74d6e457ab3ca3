"""What the `hydra:` block means for a run: its folder, its variables, and `${hydra:...}`."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from bytelatent.config.experiment_files import escaped
from bytelatent.config.overrides import is_for_hydra
from bytelatent.core.errors import UserError
from bytelatent.core.nested import look_up

logger = logging.getLogger(__name__)

_HYDRAS_OWN_FOLDERS = {
    "run.dir": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.dir": "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.subdir": "${hydra.job.num}",
}
# A `dump_dir` with one of these in it already differs between the runs of a sweep.
_OF_ONE_JOB = re.compile(
    r"\$\{hydra[:.](runtime\.output_dir|sweep\.subdir|job\.(num|id|override_dirname))"
)


@dataclass(frozen=True)
class SweepJob:
    """One run of a sweep."""

    label: str
    """Names its folder, unless the config says otherwise."""
    number: int = 0
    resolver_cache: dict[str, Any] = field(default_factory=lambda: defaultdict(dict))
    """All runs of the sweep share it, so that `${now:...}` is the same in each."""


def apply_hydra_block(
    composed: DictConfig, overrides: Sequence[str], given: Mapping[str, str], job: SweepJob | None
) -> str:
    """Makes `${hydra:...}` resolve, and returns the run's folder.

    `overrides` is the command line as it was typed.
    """
    block = composed.hydra
    _check_has_an_effect(block)
    _describe_job(block, overrides, job)
    if job:
        OmegaConf.set_cache(composed, job.resolver_cache)
    HydraConfig.instance().set_config(composed)

    raw: Any = OmegaConf.to_container(composed)
    changed = {
        key
        for key, default in _HYDRAS_OWN_FOLDERS.items()
        if look_up(raw["hydra"], key.split(".")) != default
    }
    follows_hydra = "runtime.output_dir" in str(raw.get("dump_dir"))
    is_hydras = "sweep.subdir" in changed or ("sweep.dir" in changed and "dump_dir" not in given)
    subdir = "${hydra.sweep.subdir}" if is_hydras else job and escaped(job.label)
    key = "sweep.dir" if job else "run.dir"
    if job is None and {"dump_dir", "hydra.run.dir"} <= given.keys() and not follows_hydra:
        raise UserError("dump_dir and hydra.run.dir both name the run's folder. Keep one of them.")

    if follows_hydra or (key in changed and "dump_dir" not in given):
        folder = f"${{hydra.{key}}}"
        if "scale" in given and f"hydra.{key}" not in given:  # It keeps out of the real run's.
            folder += f"_{given['scale']}"
    else:
        folder = "${dump_dir}"
        subdir = None if _OF_ONE_JOB.search(str(raw.get("dump_dir"))) else subdir
    _set_output_dir(composed, f"{folder}/{subdir}" if job and subdir else folder)
    output_dir = str(block.runtime.output_dir)
    _set_output_dir(composed, escaped(os.path.abspath(os.path.expanduser(output_dir))))
    return str(composed.dump_dir) if follows_hydra else output_dir


def _set_output_dir(composed: DictConfig, folder: str) -> None:
    OmegaConf.set_readonly(composed.hydra, False)
    composed.hydra.runtime.output_dir = folder
    HydraConfig.instance().set_config(composed)


def job_variables(block: DictConfig) -> dict[str, str]:
    """Those of `hydra.job.env_set` and `hydra.job.env_copy`."""
    return {str(name): str(value) for name, value in block.job.env_set.items()}


def _describe_job(block: DictConfig, overrides: Sequence[str], job: SweepJob | None) -> None:
    """Hydra has seen only the rewritten command line, and does not know of our sweep."""
    typed = [each for each in overrides if not is_for_hydra(each)]
    style = block.job.config.override_dirname
    named = [each for each in typed if each.lstrip("+~").split("=")[0] not in style.exclude_keys]
    dirname = style.item_sep.join(sorted(named)).replace("=", style.kv_sep)
    block.job.override_dirname = escaped(dirname)
    block.overrides.task = escaped(typed)
    block.mode = "MULTIRUN" if job else "RUN"
    if job:
        block.job.num, block.job.id = job.number, str(job.number)


def _check_has_an_effect(block: DictConfig) -> None:
    if block.job.chdir:
        raise UserError(
            "hydra.job.chdir=true is not supported: paths are read from where you start the "
            "command. Leave it out, and write ${dump_dir} where you mean the run's folder."
        )
    if block.callbacks:
        raise UserError(
            "hydra.callbacks are not run. Register a bl.Callback, and list it under callbacks."
        )
    has_own_logging = block.runtime.choices["hydra/job_logging"] != "default"
    if has_own_logging or block.verbose or block.output_subdir not in (".hydra", None):
        logger.warning(
            "hydra/job_logging, hydra.verbose and hydra.output_subdir do nothing. "
            "The run folder always has logs/ and config.yaml."
        )
