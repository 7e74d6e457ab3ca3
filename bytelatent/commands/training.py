"""What apps.train does with its command line, Hydra's flags included."""

import copy
import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from bytelatent.api.launching import train
from bytelatent.api.search import search
from bytelatent.config.compose import load_config, rewrite_for_run, to_yaml
from bytelatent.config.experiment_files import escaped
from bytelatent.config.hydra_session import PRIMARY, config_errors, hydra_session
from bytelatent.config.keys import unknown_key
from bytelatent.config.overrides import given_values, quoted
from bytelatent.config.schema import RunConfig
from bytelatent.config.sweeps import Sweep
from bytelatent.core.errors import UserError
from bytelatent.core.nested import has_path, look_up
from bytelatent.system.host import conf_dir

INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
CONFIG_PARTS = ("job", "hydra", "all")


def overrides_for_files(name: str | None, path: str | None, folder: str | None) -> list[str]:
    """Those that --config-name, --config-path and --config-dir stand for."""
    overrides = []
    if folder:
        overrides.append(f"hydra.searchpath=[{quoted(f'file://{os.path.abspath(folder)}')}]")
    if name is None and path is None:
        return overrides
    file = name if name and name.endswith((".yaml", ".yml")) else f"{name or PRIMARY}.yaml"
    places = [Path(each).expanduser() for each in (path or conf_dir(), folder) if each]
    found = next((place / file for place in places if (place / file).is_file()), None)
    if found is None:
        raise UserError(
            f"There is no {file} in {' or '.join(map(str, places))}. --config-path names its "
            "folder, from where you are. For one of our experiments, write +experiment=NAME."
        )
    is_our_own = found.resolve() == (conf_dir() / f"{PRIMARY}.yaml").resolve()
    return overrides if is_our_own else [*overrides, f"+primary={found}"]


class TrainCommand:
    def __init__(self, overrides: Sequence[str], multirun: bool) -> None:
        given = given_values(overrides)
        is_a_search = any(
            re.match(r"[\w.+]+=(\w+\((\w+, *)*)*interval\(", each) for each in overrides
        )
        if multirun and is_a_search and "hydra/sweeper" not in given:
            overrides = _with_optuna(overrides)  # Its keys may be on the command line already.
        self._sweep = Sweep(overrides)
        self._is_sweep = multirun or self._block.mode == RunMode.MULTIRUN
        if not self._is_sweep:
            for each in overrides:
                if re.match(r"[+~]*hydra[./](launcher|sweep)", each):
                    raise UserError(
                        f"{each} is for Hydra's launchers and sweepers, which need --multirun."
                    )
        elif self._sweep.intervals and not self._has_own("sweeper"):
            self._sweep = Sweep(_with_optuna(overrides))

    def configs(self) -> list[RunConfig]:
        return self._sweep.grid() if self._is_sweep else [load_config(self._sweep.typed)]

    def run(self) -> None:
        if self._is_sweep and self._has_own("sweeper"):
            search(self._sweep, self._launcher_overrides())
        else:
            train(self.configs(), self._launcher_overrides())

    def print_config(self, part: str, package: str | None, resolves: bool) -> None:
        """The run's own keys are always resolved, since its defaults follow from others."""
        documents = []
        if part == "job" and not package:
            documents = list(map(to_yaml, self._configs_to_print()))
        else:
            for config in [None] if part == "hydra" else self._configs_to_print():
                values = escaped(config.model_dump()) if config else {}
                if part != "job":
                    values = {"hydra": self._hydra_values(resolves)} | values
                documents.append(_as_yaml(values, package))
        print("---\n".join(documents), end="")

    def _configs_to_print(self) -> list[RunConfig]:
        is_search = self._is_sweep and self._sweep.intervals
        return [self._sweep.example_of_search()] if is_search else self.configs()

    def print_info(self, topic: str) -> None:
        mode = RunMode.MULTIRUN if self._is_sweep else RunMode.RUN
        shared = [each for each in self._sweep.typed if each not in self._sweep.swept]
        overrides = rewrite_for_run(shared if self._is_sweep else self._sweep.typed)
        with hydra_session() as app:
            app.show_info(topic, PRIMARY, overrides, mode)

    @property
    def _block(self) -> Any:
        return self._sweep.composed.hydra

    def _has_own(self, plugin: str) -> bool:
        return self._block.runtime.choices[f"hydra/{plugin}"] != "basic"

    def _hydra_values(self, resolves: bool) -> Any:
        composed = copy.deepcopy(self._sweep.composed)
        composed.hydra.job.num, composed.hydra.job.id = 0, "0"  # As for a sweep's first run.
        composed.hydra.runtime.output_dir = (
            "${hydra.sweep.dir}" if self._is_sweep else "${hydra.run.dir}"
        )
        with hydra_session():
            HydraConfig.instance().set_config(composed)
            return OmegaConf.to_container(composed.hydra, resolve=resolves, enum_to_str=True)

    def _launcher_overrides(self) -> list[str]:
        """They choose Hydra's launcher as it was composed, be it from a file or by keys."""
        if not (self._is_sweep and self._has_own("launcher")):
            return []
        with config_errors():
            settings: Any = OmegaConf.to_container(self._block.launcher)
            for key, value in settings.items():  # Hydra's own are known only in its sweep.
                if "${" in str(value) and "${hydra" not in str(value):
                    settings[key] = escaped(self._block.launcher[key])
        ConfigStore.instance().store("as_composed", settings, "hydra/launcher")
        named = [each for each in self._sweep.typed if re.match(r"\+*hydra\.job\.name=", each)]
        return ["hydra/launcher=as_composed", *named]


def _with_optuna(overrides: Sequence[str]) -> list[str]:
    if importlib.util.find_spec("hydra_plugins.hydra_optuna_sweeper") is None:
        raise UserError("A search over interval() needs Optuna: pip install 'bytelatent[optuna]'")
    return ["hydra/sweeper=optuna", *overrides]


def _as_yaml(values: dict[str, Any], package: str | None) -> str:
    if not package or package == "_global_":
        return OmegaConf.to_yaml(values)
    if not has_path(values, path := package.split(".")):
        raise UserError(f"--package {package}: {unknown_key(RunConfig, package)}")
    if isinstance(part := look_up(values, path), dict | list):
        return f"# @package {package}\n{OmegaConf.to_yaml(part)}"
    return OmegaConf.to_yaml([part]).removeprefix("- ")
