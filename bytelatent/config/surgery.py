"""Changes to a trained model that leave its weights of use: those for a longer context."""

from collections.abc import Mapping
from typing import Any

from bytelatent.config.overrides import keys_given
from bytelatent.core.nested import look_up, replaced_at
from bytelatent.models.config import ModelConfig

Values = dict[str, Any]

# Below `model`. None of them changes a parameter's shape.
ROPE_KEYS = ("rope_theta", "rope_scaling", "full_layers.rope_theta", "full_layers.rope_scaling")
_SCALINGS = (["rope_scaling"], ["full_layers", "rope_scaling"])


def rope_keys_given(given: Mapping[str, str]) -> list[str]:
    sections = {key: f"model.{key}".rpartition(".") for key in ROPE_KEYS}
    return [key for key, (above, _, last) in sections.items() if last in keys_given(above, given)]


def with_rope(model: Values, changes: Mapping[str, Any]) -> Values:
    """`changes` are by `ROPE_KEYS`. A scaling of the same type keeps what they do not name."""
    for key, new in changes.items():
        old = look_up(model, path := key.split("."))
        is_alike = isinstance(old, dict) and isinstance(new, dict)
        if is_alike and new.get("rope_type", old["rope_type"]) == old["rope_type"]:
            new = old | new
        if new != old:
            model = replaced_at(model, path, new)
    return model


def with_longer_context(
    model: Values, trained: ModelConfig, data: Values, given: Mapping[str, str]
) -> Values:
    """Fills in the length that a scaling starts from, and raises `max_seqlen` to the new one."""
    lengths, before = [data.get("seq_len")], trained.model_dump()
    key = "original_max_position_embeddings"
    originals = [look_up(before, [*path, key]) for path in _SCALINGS]
    original = next(filter(None, originals), trained.context_length)
    for path in _SCALINGS:
        scaling = look_up(model, path)
        if not isinstance(scaling, dict) or scaling == look_up(before, path):
            continue
        if scaling.get("rope_type") != "linear":
            scaling = {key: original} | scaling
            model = replaced_at(model, path, scaling)
        start, factor = scaling.get(key, original), scaling.get("factor")
        if isinstance(start, int) and isinstance(factor, int | float):
            lengths.append(round(start * factor))

    if trained.positions == "learned" or "max_seqlen" in keys_given("model", given):
        return model
    current = model.get("max_seqlen") or data.get("seq_len")
    longest = max((each for each in (current, *lengths) if isinstance(each, int)), default=None)
    return model if longest == current else model | {"max_seqlen": longest}
