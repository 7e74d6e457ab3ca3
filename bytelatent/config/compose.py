"""Hydra composes; the schema validates."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bytelatent.config.init_from import adopt_pretrained
from bytelatent.config.keys import defaults, validate
from bytelatent.config.overrides import given_values, rewrite
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError, did_you_mean

HYDRA_VERSION = "1.3"


def conf_dir() -> Path:
    """`conf/` is inside the package once installed, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.with_name("conf")


def load_config(overrides: Sequence[str] = ()) -> RunConfig:
    """The config that `python -m apps.train` would run with the same arguments."""
    if isinstance(overrides, str):
        raise UserError(f"load_config takes a list of overrides, as in {overrides.split()}.")
    return load_run(overrides)


def load_run(overrides: Sequence[str], subfolder: str | None = None) -> RunConfig:
    arguments = rewrite(overrides)
    values = compose(arguments)
    if subfolder and isinstance(values.get("dump_dir"), str):
        values["dump_dir"] = str(Path(values["dump_dir"], subfolder))
    if values.get("init_from"):
        values = adopt_pretrained(values, given_values(arguments))
    return validate(RunConfig, values)


def compose(arguments: Sequence[str]) -> dict[str, Any]:
    """The values that rewritten arguments give, not yet validated."""
    ConfigStore.instance().store("bytelatent_defaults", defaults(RunConfig))
    # The caller may be a Hydra app itself.
    callers, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with (
            config_errors(),
            hydra.initialize_config_dir(str(conf_dir()), version_base=HYDRA_VERSION),
        ):
            composed = hydra.compose("config", list(arguments))
            given = given_values(arguments)
            if "scale" in given and "name" not in given:  # keep out of the real run's folder
                raw: Any = OmegaConf.to_container(composed)
                composed.name = f"{raw['name']}_{given['scale']}"
            values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
            return values
    finally:
        GlobalHydra.instance().hydra = callers


@contextmanager
def config_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = sorted(error.options or [])
        if not options:
            raise UserError(str(error).partition("\n")[0]) from None
        raise UserError(
            f"There is no {group} {name}.{did_you_mean(name, options)} "
            f"The choices are: {', '.join(options)}."
        ) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        causes = (str(each).strip() for each in (error, error.__cause__) if each is not None)
        raise UserError("\n".join(dict.fromkeys(causes))) from None


def to_yaml(config: RunConfig) -> str:
    """Loads as an experiment file to the same config."""

    def escaped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escaped(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(escaped, value))
        # Users' text must not turn into an interpolation.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    return OmegaConf.to_yaml(escaped(config.model_dump()))
