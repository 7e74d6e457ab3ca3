"""Puts the architecture and the tokenizer of `init_from` in the place of the config's."""

import logging
from collections.abc import Mapping
from typing import Any

from bytelatent.checkpoint.branching import BranchPoint
from bytelatent.checkpoint.store import CheckpointStore, Manifest
from bytelatent.config.keys import validate
from bytelatent.config.overrides import keys_given
from bytelatent.config.schema import RunConfig
from bytelatent.config.surgery import ROPE_KEYS, rope_keys_given, with_longer_context, with_rope
from bytelatent.core.errors import UserError
from bytelatent.core.nested import has_path, look_up, merged, replaced_at
from bytelatent.data.config import DataConfig, TokenizerConfig
from bytelatent.data.corpus import config_tokenizer, with_tokens_of
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.models.config import (
    NETWORK_SECTIONS,
    NOT_ARCHITECTURE,
    SECTIONS,
    ModelConfig,
    dotted,
)
from bytelatent.objectives.config import section_of
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.hf.families import check_family
from bytelatent.pretrained.locate import from_checkpoint, locate
from bytelatent.system.run_folder import RunFolder

logger = logging.getLogger(__name__)

Values = dict[str, Any]


def adopt_pretrained(
    values: Values,
    given: Mapping[str, str],
    experiment: Values,
    branch_point: BranchPoint | None = None,
) -> Values:
    """`given` is the command line, whose keys must be surgery or agree with the pretrained model.

    `experiment` holds what the experiment's own files set, without the model's preset.
    """
    if not all(isinstance(values.get(section), dict) for section in ("model", "data")):
        return values  # which validation refuses
    origin, data = str(values["init_from"]), dict(values["data"])
    # A resume needs nothing of the origin, which may be gone.
    own, _ = CheckpointStore(RunFolder.at(str(values["dump_dir"])).checkpoints).newest_sound()
    if branch_point:
        own = own or branch_point.checkpoint
    resumed = own if own and _may_go_on(own.manifest, origin) else None
    stored = from_checkpoint(resumed) if resumed else locate(origin)

    if stored.tokenizer_config is not None:
        if keys_given("data.tokenizer", given):
            _check_tokenizer(origin, stored, validate(TokenizerConfig, data["tokenizer"]))
        data["tokenizer"] = stored.tokenizer_config.model_dump()
        if resumed:
            data["tokenizer"] = resumed.manifest.config["data"]["tokenizer"]
        data.setdefault("add_bos", stored.add_bos and stored.tokenizer.bos_id is not None)

    asked, model = values["model"], stored.model.model_dump()
    if stored.model.heads == "value" and section_of(values["objective"]).heads != "value":
        raise UserError(
            f"init_from={origin} is a reward model, so it can start only objective=orm."
        )
    is_new = resumed is None or bool(branch_point and resumed.manifest == branch_point.manifest)
    rope = _rope_changes(stored.model, values, given, experiment, is_new)
    model = with_rope(model, rope)
    model["vocab_size"] = _vocab_size(stored, asked, data, given)
    _check_model(origin, stored.model, model["vocab_size"], asked, given)
    settings = {key: asked.get(key) for key in NOT_ARCHITECTURE if key != "family"}
    for key in {"init_zero_outputs", "init_head_std"} - keys_given("model", given):
        del settings[key]  # A preset's may not suit it, and it has weights.
    if stored.model.ties_head:  # whose logits it scales
        del settings["mup_base_dim"]
    if stored.model.positions != "learned":
        lengths = [model["max_seqlen"], data.get("seq_len")]
        longest = max((n for n in lengths if isinstance(n, int)), default=None)
        settings["max_seqlen"] = asked.get("max_seqlen") or longest
    if "family" in keys_given("model", given):
        check_family(asked["family"])
    settings |= {key: asked[key] for key in keys_given("model", given) & {"family", "heads"}}
    settings["mtp"] = asked.get("mtp") or {}  # The trunk is whole with or without it.
    for key in NETWORK_SECTIONS:
        settings[key] = _network_section(key, model[key], asked.get(key), given)
    model |= {key: value for key, value in settings.items() if value is not None}
    if rope or branch_point:
        model = with_longer_context(model, stored.model, data, given)
    return values | {"model": model, "data": data}


def _rope_changes(
    stored: ModelConfig, values: Values, given: Mapping[str, str], experiment: Values, is_new: bool
) -> dict[str, Any]:
    """By `ROPE_KEYS`: those on the command line, and those that the experiment sets itself."""
    keys, own, theirs = rope_keys_given(given), experiment.get("model"), stored.model_dump()
    asked = {key: look_up(values["model"], key.split(".")) for key in ROPE_KEYS}
    if isinstance(own, dict) and not _is_another_model(experiment, stored, values["init_from"]):
        written = [key for key in ROPE_KEYS if key not in keys and has_path(own, key.split("."))]
        if is_new:
            keys += written
        elif idle := [key for key in written if with_rope(theirs, {key: asked[key]}) != theirs]:
            logger.warning(
                "The run began without the experiment's model.%s, and goes on so. "
                "For that change, start another run or a branch.",
                idle[0],
            )
    return {key: asked[key] for key in keys}


def _is_another_model(experiment: Values, stored: ModelConfig, origin: str) -> bool:
    """An experiment that spells out a whole architecture is a preset, which init_from replaces."""
    own = experiment["model"]
    is_a_runs_config = {"family", "heads"} <= own.keys()
    if is_a_runs_config and experiment.get("init_from") != origin:
        return True
    return any(key in own and own[key] != getattr(stored, key) for key in ("dim", "n_layers"))


def _vocab_size(
    stored: Pretrained, asked: Values, data: Values, given: Mapping[str, str]
) -> int | None:
    """Added tokens take the rows that only padded the vocabulary, and then new ones."""
    size, keys = stored.model.vocab_size, keys_given("model", given)
    lists = {key: data.get(key) or [] for key in ("added_tokens", "added_special_tokens")}
    padding = {key: asked[key] for key in keys & {"vocab_multiple_of", "vocab_size"}}
    padded = validate(ModelConfig, padding)
    if size is None or not any(lists.values()):
        if size and size % padded.vocab_multiple_of:
            raise UserError(
                f"init_from={stored.origin} has a vocabulary of {size}, which "
                "model.vocab_multiple_of cannot pad without added tokens. Take the override away."
            )
        return size
    config = validate(DataConfig, lists | {"sources": {"any": 1}, "tokenizer": data["tokenizer"]})
    tokenizer = stored.tokenizer if stored.tokenizer_config else config_tokenizer(config.tokenizer)
    needed = max(size, with_tokens_of(config, tokenizer).vocab_size, padded.vocab_size or 0)
    return padded.padded_vocabulary(needed)


def starting_tokenizer(config: RunConfig) -> Tokenizer | None:
    """That of a new run's start, where data.tokenizer cannot spell it out: a PEFT adapter's, or
    bytes with a chat template."""
    if not config.init_from:
        return None
    start = locate(config.init_from)
    if start.tokenizer_config != config.data.tokenizer:
        return None
    if config.lora.load and (loaded := locate(config.lora.load)).open_tokenizer:
        start = loaded
    is_a_chat_model_of_bytes = config.data.tokenizer.name == "bytes" and start.chat_template
    return start.tokenizer if start.open_tokenizer or is_a_chat_model_of_bytes else None


def _may_go_on(saved: Manifest, origin: str) -> bool:
    """Weights that a run knows by their hash may have moved. `follow_moves` checks them."""
    hashed = [each for each in (saved.base, saved.reference) if each and each.path]
    return saved.config.get("init_from") == origin or bool(hashed)


def _network_section(key: str, stored: Values | None, asked: Any, given: Mapping[str, str]) -> Any:
    """The stored one, with those changes on the command line that leave its weights of use."""
    network = NETWORK_SECTIONS[key]
    if stored is None:
        return asked if network.may_be_added else None
    if not isinstance(asked, dict):
        return stored
    if network.may_be_added:
        return stored | {name: asked[name] for name in keys_given(f"model.{key}", given)}
    for adjustable in network.adjustable_keys:
        section, _, name = f"model.{key}.{adjustable}".rpartition(".")
        if name in keys_given(section, given):
            path = adjustable.split(".")
            stored = replaced_at(stored, path, look_up(asked, path))
    return stored


def _check_model(
    origin: str,
    stored: ModelConfig,
    vocab_size: int | None,
    asked: Values,
    given: Mapping[str, str],
) -> None:
    stored = stored.model_copy(update={"vocab_size": vocab_size})
    keys, surgery = keys_given("model", given), rope_keys_given(given)
    if not given.get("model", "{").startswith("{"):  # a preset, which may leave these two open
        keys |= {key for key in asked if asked[key] or key not in ("vocab_size", "max_seqlen")}
    addable = {key for key, network in NETWORK_SECTIONS.items() if network.may_be_added}
    changes = {key: asked.get(key) for key in keys - {"heads", "mtp", *addable, *surgery}}
    if isinstance(full := changes.get("full_layers"), dict):
        others = {key: new for key, new in full.items() if f"full_layers.{key}" not in surgery}
        changes["full_layers"] = others or stored.model_dump()["full_layers"]
    if changes.get("ffn_dim_multiplier") or "multiple_of" in changes:
        changes.setdefault("ffn_dim", None)
    whole, theirs = stored.model_dump(), dotted(stored.architecture())
    for section in (*SECTIONS, "part_options"):  # of which the command line may give a part
        if whole[section] and isinstance(changes.get(section), dict):
            changes[section] = merged(whole[section], changes[section])
    try:
        ours = dotted(ModelConfig.model_validate(whole | changes).architecture())
    except ValueError:
        ours = theirs | {key: new for key, new in dotted(changes).items() if key in theirs}
    if conflicts := [key for key in theirs if ours.get(key) != theirs[key]]:
        named = [key for key in conflicts if key.partition(".")[0] in keys] or conflicts
        listing = ", ".join(f"model.{key}={theirs[key]} (not {ours.get(key)})" for key in named[:4])
        raise UserError(
            f"init_from={origin} decides the architecture, and has {listing}. "
            "Take the override away, or train from scratch with init_from=null."
        )


def _check_tokenizer(origin: str, stored: Pretrained, asked: TokenizerConfig) -> None:
    if config_tokenizer(asked).fingerprint != stored.tokenizer.fingerprint:
        raise UserError(
            f"init_from={origin} brings its own tokenizer, and data.tokenizer names another. "
            "Take the override away."
        )
