"""Which layers have a window, RoPE or a recurrence, in each family's own words."""

from collections.abc import Sequence
from dataclasses import dataclass

from bytelatent.models.architecture import shortest_pattern, shortest_period
from bytelatent.models.config import NO_MIXER, ModelConfig
from bytelatent.pretrained.hf.family import FULL, SLIDING, Rule, Settings, sliding_layers

LINEAR = "linear_attention"
_OLDER_NAMES = {"mamba": LINEAR, "attention": FULL}


@dataclass(frozen=True)
class Windows(Rule):
    """Unless `layer_types` says otherwise, every n-th layer attends in full."""

    period: int
    period_key: str | None = None

    def read(self, left: Settings, ours: Settings) -> Settings:
        period = left.pop(self.period_key, self.period) if self.period_key else self.period
        is_sliding = [(layer + 1) % period != 0 for layer in range(ours["n_layers"])]
        return _windows(left, ours["sliding_window"], is_sliding)

    def write(self, config: ModelConfig) -> Settings:
        """They build a window's mask whether a layer uses it or not."""
        window = config.sliding_window or config.context_length
        return {"layer_types": _layer_types(config), "sliding_window": window}


@dataclass(frozen=True)
class QwensWindows(Rule):
    """`use_sliding_window` turns them on from the layer `max_window_layers`."""

    alternate_before: bool = False
    """Qwen2-MoE has them in every other layer before that one instead."""

    def read(self, left: Settings, ours: Settings) -> Settings:
        window = ours["sliding_window"] if left.pop("use_sliding_window", False) else None
        first, layers = left.pop("max_window_layers", 28), range(ours["n_layers"])
        if self.alternate_before:
            return _windows(left, window, [n < first and n % 2 == 0 for n in layers])
        return _windows(left, window, [n >= first for n in layers])

    def write(self, config: ModelConfig) -> Settings:
        kinds = _layer_types(config)
        return {"layer_types": kinds, "use_sliding_window": SLIDING in kinds}


class WindowInAllLayers(Rule):
    def read(self, left: Settings, ours: Settings) -> Settings:
        return {} if left.pop("use_sliding_window", False) else {"sliding_window": None}

    def write(self, config: ModelConfig) -> Settings:
        return {"use_sliding_window": SLIDING in _layer_types(config)}


class SmolLm3sLayers(Rule):
    """Some have no RoPE, and by default only those have any window."""

    def read(self, left: Settings, ours: Settings) -> Settings:
        interval, layers = left.pop("no_rope_layer_interval", 4), range(ours["n_layers"])
        # Despite its name, this list has a 1 where there is RoPE.
        listed = left.pop("no_rope_layers", None) or [(n + 1) % interval for n in layers]
        rotates = [bool(listed[layer]) for layer in layers]
        window = ours["sliding_window"] if left.pop("use_sliding_window", False) else None
        windows = _windows(left, window, [not each for each in rotates])
        return windows | {"rope_layers": shortest_period(rotates)}

    def write(self, config: ModelConfig) -> Settings:
        rotates = [int(config.rotates(layer)) for layer in range(config.n_layers)]
        return QwensWindows().write(config) | {"no_rope_layers": rotates}


@dataclass(frozen=True)
class Hybrid(Rule):
    """`layer_types` gives each layer attention or this mixer."""

    mixer: str
    interval: int | None = None
    """By default every n-th layer attends, or none does."""
    names: tuple[str, str] = (LINEAR, FULL)
    """For the two in an export."""

    def read(self, left: Settings, ours: Settings) -> Settings:
        interval = left.pop("full_attention_interval", self.interval) if self.interval else None
        layers = range(ours["n_layers"])
        usual = [FULL if interval and (n + 1) % interval == 0 else LINEAR for n in layers]
        kinds = _among(left.pop("layer_types", None) or usual, (LINEAR, FULL))
        if len(kinds) != len(layers):
            raise ValueError(f"layer_types must list all {len(layers)} layers.")
        return _mixers([self.mixer if kind == LINEAR else "attention" for kind in kinds], ours)

    def write(self, config: ModelConfig) -> Settings:
        mixers = map(config.mixer_of, range(config.n_layers))
        return {"layer_types": [self.names[name == "attention"] for name in mixers]}


class NemotronsLayers(Rule):
    """Each is only one half of a block."""

    letters = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}  # noqa: RUF012

    def read(self, left: Settings, ours: Settings) -> Settings:
        pattern = left.pop("hybrid_override_pattern", None) or "ME*-"
        listed = left.pop("layers_block_type", None) or left.pop("layer_types", None)
        usual = [self.letters.get(letter, letter) for letter in pattern]
        kinds = _among(listed or usual, tuple(self.letters.values()))
        if (count := left.pop("num_hidden_layers", len(kinds))) != len(kinds):
            raise ValueError(f"num_hidden_layers={count}, and the pattern has {len(kinds)}.")
        mixers = [{LINEAR: "mamba2", FULL: "attention"}.get(kind, NO_MIXER) for kind in kinds]
        found = _mixers(mixers, ours) | {"n_layers": len(kinds)}
        found["feed_forwards"] = shortest_period([name == NO_MIXER for name in mixers])
        if "moe" in kinds:
            found["moe.dense_layers"] = [n for n, kind in enumerate(kinds) if kind == "mlp"]
        return found

    def write(self, config: ModelConfig) -> Settings:
        def letter_of(layer: int) -> str:
            if config.has_feed_forward(layer):
                return "E" if layer in config.expert_layers else "-"
            return "*" if config.mixer_of(layer) == "attention" else "M"

        pattern = "".join(map(letter_of, range(config.n_layers)))
        return {"hybrid_override_pattern": pattern, "num_hidden_layers": config.n_layers}


def _windows(left: Settings, window: int | None, is_sliding: list[bool]) -> Settings:
    if kinds := left.pop("layer_types", None):
        is_sliding = sliding_layers(kinds, len(is_sliding))
    if not window or not any(is_sliding):
        return {"sliding_window": None}
    return {"sliding_window": window, "window_pattern": shortest_pattern(is_sliding)}


def _layer_types(config: ModelConfig) -> list[str]:
    return [SLIDING if config.window_of(layer) else FULL for layer in range(config.n_layers)]


def _among(kinds: Sequence[str], known: Sequence[str]) -> list[str]:
    kinds = [_OLDER_NAMES.get(kind, kind) for kind in kinds]
    if unknown := set(kinds) - set(known):
        raise ValueError(f"a layer of the type {min(unknown)} is none of {', '.join(known)}.")
    return kinds


def _mixers(names: list[str], ours: Settings) -> Settings:
    """A mixer that no layer has keeps no options."""
    options = [key for key in ours if key.startswith("part_options.")]
    idle = [key for key in options if key.split(".")[1] not in names]
    return {"mixers": shortest_period(names)} | dict.fromkeys(idle)
