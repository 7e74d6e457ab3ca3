"""Sets Hydra up on our configs, and turns its errors into a user's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import hydra
import yaml
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from bytelatent.config.keys import defaults
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.system.host import HYDRA_VERSION, conf_dir

PRIMARY = "config"


@contextmanager
def hydra_session(without_defaults_of: str | None = None) -> Iterator[Hydra]:
    base = defaults(RunConfig)
    del base["data"]["add_bos"]  # where nothing sets it, init_from may
    base["objective"] = {"name": base["objective"]["name"]}  # The others lack this one's keys.
    if without_defaults_of:
        base[without_defaults_of] = {}
    ConfigStore.instance().store("bytelatent_defaults", base)
    # The caller may be a Hydra app itself.
    callers, callers_config = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    GlobalHydra.instance().hydra = None
    try:
        with (
            config_errors(),
            hydra.initialize_config_dir(str(conf_dir()), "train", version_base=HYDRA_VERSION),
        ):
            app = GlobalHydra.instance().hydra
            assert app is not None
            yield app
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = callers, callers_config


def compose_with_hydra_block(arguments: Sequence[str]) -> DictConfig:
    """Within a session."""
    return hydra.compose(PRIMARY, list(arguments), return_hydra_config=True)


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
