"""A run's plugins: which files stand for them, and whether they register what the config names."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import CALLBACKS, OBJECTIVES, OPTIMIZERS, PARTS
from bytelatent.core.errors import UserError
from bytelatent.pretrained.hf.families import check_family
from bytelatent.system.plugins import Plugin, load_plugins
from bytelatent.system.run_folder import RunFolder

logger = logging.getLogger(__name__)

_launched_copies: ContextVar[Sequence[str] | None] = ContextVar("launched_copies", default=None)


def load_run_plugins(files: Sequence[str], dump_dir: str) -> list[Plugin]:
    if (copies := _launched_copies.get()) is not None:
        return load_plugins(copies)
    return load_plugins([_file_or_copy(file, RunFolder.at(dump_dir)) for file in files])


def keep_plugins(config: RunConfig) -> list[str]:
    """Copies them into the run folder, and returns the copies."""
    plugins = load_run_plugins(config.plugins, config.dump_dir)
    return [str(plugin.keep_in(RunFolder.at(config.dump_dir).path)) for plugin in plugins]


@contextmanager
def using_copies(copies: Sequence[str] | None) -> Iterator[None]:
    """Within it, these take the place of the files that a run's config names.

    A job may wait for days, while its user goes on editing those.
    """
    token = _launched_copies.set(copies)
    try:
        yield
    finally:
        _launched_copies.reset(token)


def check_registered(config: RunConfig) -> None:
    OPTIMIZERS.check(config.optim.name, "optim.name")
    for group in config.optim.groups:
        OPTIMIZERS.check(group.optimizer or config.optim.name, "optim.groups")
    for role, name in config.optim.optimizers_by_role.items():
        OPTIMIZERS.check(name, f"optim.roles.{role}.optimizer")
    OBJECTIVES.check(config.objective.name, "objective.name")
    for name, _ in config.named_callbacks:
        CALLBACKS.check(name, "callbacks")
    if not config.init_from:  # whose family may have come from a plugin that it no longer needs
        check_family(config.model.family)
    for name in config.model.recurrent_mixers:
        PARTS.check(name, "model.mixers")
        if PARTS.is_built_in(name) and name in PARTS.own:
            raise UserError(f"model.mixers: {name} is built in. Give your own part another name.")


def _file_or_copy(file: str, folder: RunFolder) -> Path:
    """A run goes on with its own copy of a file that is gone."""
    path = Path(file).expanduser()
    if path.exists():
        return path
    checkpoint, _ = CheckpointStore(folder.checkpoints).newest_sound()
    records = checkpoint.manifest.plugins if checkpoint else []
    copies = [record.copy_in(folder.path) for record in records if record.name == path.name]
    if len(copies) != 1 or not copies[0].exists():
        return path
    logger.warning("There is no %s here, so the run uses its copy, %s.", file, copies[0])
    return copies[0]
