"""What may change when a run goes on, in its own folder or as a branch."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from bytelatent.checkpoint.store import Manifest
from bytelatent.config.keys import flatten, validate
from bytelatent.config.schema import RunConfig
from bytelatent.config.surgery import ROPE_KEYS
from bytelatent.core.errors import UserError
from bytelatent.core.nested import look_up
from bytelatent.data.config import ReadingConfig
from bytelatent.models.config import DROPOUTS, INITIAL_VALUES, ModelConfig, dotted
from bytelatent.optim.config import GroupConfig

# Keys, and whole sections, that leave what is learned alone. The contents of the data, the
# tokenizer and the plugins are compared instead of their paths. Sections name further keys.
_FREE = (
    *("name", "dump_dir", "init_from", "probe_freq", "async_eval_gpus", "plugins", "callbacks"),
    *("branch_from", "metric", "flops"),
    *("checkpoint", "eval", "logging", "profiling", "stop", "resume", "distributed", "launcher"),
    *("data.root_dir", "data.batch_size", "data.load_async", "data.num_workers"),
    *("data.prefetch_size", "data.tokenizer", "model", "data.pad_to_multiple"),
    *(f"data.{key}" for key in ReadingConfig.model_fields),
)
_NOT_FREE = (
    *("distributed.model_dtype", "distributed.gradient_dtype", "distributed.float8"),
    *(f"model.{key}" for key in (*INITIAL_VALUES, *DROPOUTS)),
)


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"  {self.key}: {self.old} -> {self.new}"


def check_resume(
    saved: Manifest, new: Manifest, config: RunConfig, renamed: Mapping[str, str] | None = None
) -> list[Change]:
    """Refuses what may not change, and returns the changes that the run goes on with.

    `renamed` maps old names of sources to new ones with the same contents, which need no consent.
    """
    where = f"{config.dump_dir} holds a run at step {saved.step}"
    start_anew = "give this run a new name (or dump_dir)"
    if (origin := _origin(saved.config)) != _origin(new.config):
        raise UserError(
            f"{where} that began with init_from={origin or 'null'}. "
            f"Set that again (its files need not exist), or {start_anew}."
        )
    if saved.tokenizer_fingerprint != new.tokenizer_fingerprint:
        old = saved.config["data"]["tokenizer"]
        raise UserError(
            f"{where} with another tokenizer: {old['name']}, {old['path'] or 'no file'}. "
            f"Set data.tokenizer back to it (each checkpoint has a copy), or {start_anew}."
        )
    earlier = validate(RunConfig, saved.config)
    if reshaped := _changes(_architecture(saved.model, earlier), _architecture(new.model, config)):
        raise UserError(
            _listing(f"{where} with another model:", reshaped, f"Undo that, or {start_anew}.")
        )
    changes = _changes_to_learning(saved, new, earlier, config)
    decisive = [change for change in changes if not _only_renames(change, renamed or {})]
    if decisive and not config.resume.accept_changes:
        remedy = (
            f"Either {start_anew}, or add resume.accept_changes=true to go on with the changes."
        )
        raise UserError(
            _listing(f"{where}, and these keys change what it learns:", decisive, remedy)
        )
    # Callbacks only watch, so a change to them is noted and needs no consent.
    changes += _changes({"callbacks": earlier.callbacks}, {"callbacks": config.callbacks})
    if any(change.key == "objective.reference" for change in changes):
        raise UserError(f"{where} with another objective.reference. Undo that, or {start_anew}.")
    if config.steps < saved.step:
        raise UserError(f"{where}, past steps={config.steps}. Raise steps, or {start_anew}.")
    return changes


def check_branch(parent: Manifest, new: Manifest, config: RunConfig) -> list[Change]:
    """A branch may change all that leaves its parent's weights and optimizer state of use."""
    where = f"branch_from={config.branch_from} is at step {parent.step}"
    remedy = "Undo that, or take its weights alone with init_from."
    if parent.tokenizer_fingerprint != new.tokenizer_fingerprint:
        raise UserError(f"{where} with another tokenizer, or other added tokens. {remedy}")
    earlier = validate(RunConfig, parent.config)
    old_shape = _architecture(_without_rope(parent.model), earlier)
    new_shape = _architecture(_without_rope(new.model), config)
    # Freezing leaves state unread, but thawing would need some that was never saved.
    groups = [
        each for each in config.optim.groups if not each.frozen or each in earlier.optim.groups
    ]
    new_shape["optim.groups"] = _groups_with_other_state(groups)

    changes = _changes_to_learning(parent, new, earlier, config)
    surgery = _changes(_rope_of(parent.model), _rope_of(new.model))
    refused = _changes(old_shape, new_shape)
    refused += [change for change in changes if change.key == "objective.reference"]
    if refused:
        raise UserError(_listing(f"{where}, and a branch cannot change these:", refused, remedy))
    if config.steps <= parent.step:
        raise UserError(
            f"{where}, and this run would end at step {config.steps}. steps and tokens count "
            "from the parent's start: raise one of them."
        )
    return changes + surgery


def _rope_of(model: ModelConfig) -> dict[str, Any]:
    values = model.model_dump()
    return {f"model.{key}": look_up(values, key.split(".")) for key in ROPE_KEYS}


def _without_rope(model: ModelConfig) -> ModelConfig:
    """With the defaults in place of the keys that surgery may change."""
    plain = {"rope_theta": ModelConfig.model_fields["rope_theta"].default, "rope_scaling": None}
    full = model.full_layers and model.full_layers.model_copy(update=dict.fromkeys(plain))
    return model.model_copy(
        update=plain | {"full_layers": full if full and full.replacements else None}
    )


def _changes_to_learning(
    saved: Manifest, new: Manifest, earlier: RunConfig, config: RunConfig
) -> list[Change]:
    changes = _changes(flatten(earlier), flatten(config))
    changes = [change for change in changes if not _is_free(change.key, earlier, config)]
    if {each.sha256 for each in saved.plugins} != {each.sha256 for each in new.plugins}:
        old_files, new_files = (
            ", ".join(map(str, each.plugins)) or "none" for each in (saved, new)
        )
        changes.append(Change("plugins", old_files, new_files))
    return changes


def _only_renames(change: Change, renamed: Mapping[str, str]) -> bool:
    def with_new_names(mix: dict[str, float]) -> dict[str, float]:
        return {renamed.get(name, name): weight for name, weight in mix.items()}

    if change.key == "data.sources_after":
        return {step: with_new_names(mix) for step, mix in change.old.items()} == change.new
    return change.key == "data.sources" and with_new_names(change.old) == change.new


def _origin(config: dict[str, Any]) -> str | None:
    """A mounted one has another path in each job."""
    return config.get("launcher", {}).get("inputs", {}).get("init_from", config.get("init_from"))


def _architecture(model: ModelConfig, run: RunConfig) -> dict[str, Any]:
    """All that decides what a checkpoint holds."""
    lora = run.lora.model_dump(exclude={"alpha", "dropout", "local_lr", "local_lr_ratio"})
    sections = {
        "model": dotted(model.architecture()),
        "lora": lora,
        "objective": {"name": run.objective.name},
        "optim": {
            "name": run.optim.name,
            "roles": run.optim.optimizers_by_role,
            "groups": _groups_with_other_state(run.optim.groups),
        },
    }
    return {
        f"{name}.{key}": value for name, each in sections.items() for key, value in each.items()
    }


def _groups_with_other_state(all_groups: list[GroupConfig]) -> list[dict[str, Any]]:
    """The groups that decide which parameters have which optimizer's state."""
    keys = {"match", "frozen", "optimizer"}
    groups = [group.model_dump(include=keys, exclude_defaults=True) for group in all_groups]
    while groups and groups[-1].keys() == {"match"}:
        groups.pop()
    return groups


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
    keys = (key for key in old | new if old.get(key) != new.get(key))
    return [Change(key, old.get(key), new.get(key)) for key in keys]


def _is_free(key: str, *configs: RunConfig) -> bool:
    free, decisive = list(_FREE), list(_NOT_FREE)
    for config in configs:
        for prefix, section in config.named_sections():
            free += [prefix + name for name in section.free_on_resume]
            decisive += [prefix + name for name in section.decisive_on_resume]
    if any(fnmatchcase(key, pattern) for pattern in decisive):
        return False
    return any(key == name or key.startswith(f"{name}.") for name in free)


def _listing(heading: str, changes: list[Change], remedy: str) -> str:
    return "\n".join([heading, *map(str, changes), remedy])
