"""A run knows its base, its reference and its teacher by their hashes, and follows their moves."""

from pathlib import Path
from typing import Any

from bytelatent.checkpoint.store import Manifest, Origin
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.core.nested import merged_at
from bytelatent.pretrained.locate import locate_weights


def follow_moves(saved: Manifest, config: RunConfig) -> Manifest:
    """The manifest as it would be had the run begun with the weights where they are now."""
    origins = {"base": saved.base, "reference": saved.reference, "teacher": saved.teacher}
    before, now = _paths(saved.config), _paths(config.model_dump())
    keys = {"base": "init_from", "reference": next(filter(before.get, before), "init_from")}
    keys["teacher"] = "objective.teacher"
    mounted = getattr(config.launcher, "inputs", {})  # These have another path in each job.
    values = saved.config
    for role, origin in origins.items():
        key = keys[role]
        if not (origin and origin.path and (path := now[key])) or key in mounted:
            continue
        is_unchanged = path == before[key]
        if is_unchanged and (path == origin.path or Path(origin.path).exists()):
            continue
        try:
            found = locate_weights(path, origin.fingerprint)
        except UserError as error:
            if is_unchanged:  # Whatever needs those weights will say so.
                continue
            raise UserError(
                f"{config.dump_dir} holds a run at step {saved.step} that began with "
                f"{key}={before[key]}, and needs the same weights. {error} "
                f"Set {key} to where they are now, or give this run a new name (or dump_dir)."
            ) from None
        origins[role] = Origin(path=found.origin, fingerprint=origin.fingerprint)
        values = merged_at(values, key.split("."), path)
    return saved.model_copy(update={"config": values, **origins})


def _paths(config: dict[str, Any]) -> dict[str, str | None]:
    """The keys that name weights. The first that is set names the reference."""
    return {
        "objective.reference": config.get("objective", {}).get("reference"),
        "lora.load": config.get("lora", {}).get("load"),
        "init_from": config.get("init_from"),
        "objective.teacher": config.get("objective", {}).get("teacher"),
    }
