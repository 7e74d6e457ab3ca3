"""A model's settings in one spelling, so that two configs of the same model compare as equal."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from bytelatent.models.attention_config import FullLayersConfig

if TYPE_CHECKING:
    from bytelatent.models.config import ModelConfig

Entry = TypeVar("Entry")

_SPELLINGS = ("multiple_of", "ffn_dim_multiplier", "vocab_multiple_of")


def architecture_of(model: "ModelConfig", without: Collection[str]) -> dict[str, Any]:
    layers = range(model.n_layers)
    windows = [model.window_of(layer) for layer in layers]
    mixer_options = {
        name: options.model_dump(exclude=options.only_initial)
        for name, options in model.mixer_options.items()
    }
    return model.model_dump(exclude={*_SPELLINGS, *without}) | {
        "mixers": shortest_period([model.mixer_of(layer) for layer in layers]),
        "part_options": model.part_options | mixer_options,
        "feed_forwards": shortest_period([model.has_feed_forward(layer) for layer in layers]),
        "rope_layers": shortest_period([model.rotates(layer) for layer in layers]),
        "n_kv_heads": model.kv_heads,
        "head_dim": model.head_width,
        "ffn_dim": model.ffn_width if model.dense_layers or model.diffusion else None,
        "moe": _experts(model),
        "mtp": {"depth": model.mtp.depth, "kind": model.mtp.kind if model.mtp.depth else None},
        "full_layers": _full_layers(model),
        "blt": model.blt and model.blt.in_effect(model),
        "attention_scale": float(f"{model.score_scale:.12g}"),
        "embedding_multiplier": model.embedding_scale,
        "logit_multiplier": model.logit_scale,
        "max_seqlen": model.max_seqlen if model.positions == "learned" else None,
        "sliding_window": model.sliding_window if any(windows) else None,
        "window_pattern": shortest_pattern([bool(window) for window in windows]),
    }


def _experts(model: "ModelConfig") -> dict[str, Any] | None:
    if (moe := model.moe) is None:
        return None
    return moe.model_dump() | {
        "expert_dim": model.expert_width,
        "first_dense": 0,
        "every": 1,
        "dense_layers": model.dense_layers,
        "group_score": moe.group_score if moe.top_groups < moe.n_groups else "best_two",
    }


def _full_layers(model: "ModelConfig") -> dict[str, Any] | None:
    if model.full_layers is None:
        return None
    full = model.model_copy(update=model.full_layers.replacements)
    settings = full.model_dump(include=set(FullLayersConfig.model_fields))
    return settings | {"head_dim": full.head_width, "n_kv_heads": full.kv_heads}


def shortest_period(entries: Sequence[Entry]) -> list[Entry]:
    """The shortest list that, repeated over the layers, gives these."""
    starts = (list(entries[:n]) for n in range(1, len(entries) + 1))
    return next(each for each in starts if (each * len(entries))[: len(entries)] == list(entries))


def shortest_pattern(is_sliding: list[bool]) -> str:
    """A `window_pattern` for these layers. It is S where there is no window at all."""
    if not any(is_sliding):
        return "S"
    return "".join("S" if each else "F" for each in shortest_period(is_sliding))
