"""Tells a caller which plugins a checkpoint's model needs. It never runs one."""

import logging

from bytelatent.checkpoint.store import Checkpoint
from bytelatent.core.built_ins import PARTS
from bytelatent.core.errors import UserError
from bytelatent.system.plugins import hash_of_plugin_with

logger = logging.getLogger(__name__)


def check_plugins_are_loaded(checkpoint: Checkpoint) -> None:
    manifest = checkpoint.manifest
    for record in manifest.plugins:
        copy = record.copy_in(checkpoint.path.parent.parent)
        for name in sorted(set(record.parts) & set(manifest.model.own_parts)):
            if name not in PARTS:
                place = copy if copy.exists() else "in plugins/ in the folder of its run"
                argument = copy if copy.exists() else "FILE"
                raise UserError(
                    f"{checkpoint.path} needs the part {name} from the plugin {record.name}, and "
                    f"loading runs no file that you do not name. Its copy is {place}. If you "
                    f"trust that file, add 'plugins=[{argument}]', or in Python pass it in "
                    "plugins=[...]."
                )
            if hash_of_plugin_with(PARTS.find(name, "model")) not in (None, record.sha256):
                logger.warning(
                    "The part %s comes from another file than the one that %s was trained with, "
                    "which is %s.",
                    *(name, checkpoint.path, copy if copy.exists() else record),
                )
