"""The flags of Mamba hybrids, whose layers are halves of blocks, of Qwen3-Next, and of MTP."""

import re

from bytelatent.convert.translation import Translation
from bytelatent.models.architecture import shortest_period

_MIXERS = {"M": "mamba2", "*": "attention", "-": "none", "E": "none"}
_MAMBA = "model.part_options.mamba2"
_PATTERNS = ("hybrid-layer-pattern", "hybrid-override-pattern")
_SHARES = ("hybrid-attention-ratio", "hybrid-mlp-ratio")
_DELTANET_SIZES = {
    "n_key_heads": "linear-num-key-heads",
    "n_value_heads": "linear-num-value-heads",
    "key_dim": "linear-key-head-dim",
    "value_dim": "linear-value-head-dim",
}


def spec_name(t: Translation) -> str:
    """Such as deepseek, of MindSpeed's module deepseek_spec."""
    found = re.search(r"(\w+)_spec\b", t.text("spec"))
    return found[1] if found else ""


def is_mamba(t: Translation) -> bool:
    return spec_name(t) in ("mamba", "mamba_stack", "hybrid_stack")


def layer_pattern(t: Translation) -> str:
    """A letter for each layer. The bars between pipeline stages are left out."""
    return t.text(t.first(*_PATTERNS)).replace("|", "")


def translate(t: Translation) -> None:
    _further_tokens(t)
    _qwen3_next(t)
    flag = t.first(*_PATTERNS)
    if not is_mamba(t):
        for each in (flag, "is-hybrid-model"):
            if each in t:
                t.refuse("Only the --spec of a Mamba stack builds such layers.", each)
        return
    layers = t.size("model.n_layers")
    pattern = layer_pattern(t) or _spread_evenly(layers, *map(t.number, _SHARES))
    if len(pattern) != layers or set(pattern) - set(_MIXERS):
        t.refuse(f"It needs one of {' '.join(_MIXERS)} for each of {layers} layers.", flag)
        return
    origins = ("spec", "is-hybrid-model", flag, *_SHARES)
    t.put("model.mixers", shortest_period([_MIXERS[each] for each in pattern]), *origins)
    t.put("model.feed_forwards", shortest_period([each in "-E" for each in pattern]), *origins)
    if "E" in pattern:
        t.put("model.moe.dense_layers", [n for n, each in enumerate(pattern) if each == "-"], flag)
    elif "-" not in pattern:
        t.put("model.ffn_bias", False)
    if "*" not in pattern:
        t.put("model.attention_dropout", 0.0)
    if "M" in pattern:
        _mamba(t, is_mindspeeds=spec_name(t) == "mamba")


def _spread_evenly(layers: int, attention_share: float, mlp_share: float) -> str:
    """As Megatron does: first attention, and then feed-forwards among the layers that are left."""
    pattern = ["M"] * layers
    attending, feeding = round(layers * attention_share), round(layers * mlp_share)
    gaps = {"*": (layers - attending) / (attending + 1)}
    if feeding:
        gaps["-"] = (layers - attending - feeding) / feeding
    for letter, gap in gaps.items():
        until_next = gap
        for layer in [n for n in range(layers) if pattern[n] == "M"]:
            is_due = until_next < 0.5
            pattern[layer] = letter if is_due else "M"
            until_next += gap if is_due else -1
    return "".join(pattern)


def _mamba(t: Translation, is_mindspeeds: bool) -> None:
    head_dim = t.count("mamba-head-dim", 64)
    inner = t.count("mamba-expand", 1 if is_mindspeeds else 2) * t.size("model.dim")
    heads = t.count("mamba-num-heads", max(1, inner // head_dim))
    t.put(f"{_MAMBA}.n_heads", heads, "mamba-expand", "mamba-num-heads")
    t.put(f"{_MAMBA}.head_dim", head_dim, "mamba-head-dim")
    for ours, flag, usual in (
        ("state_dim", "mamba-state-dim", 128),
        ("n_groups", "mamba-num-groups", 8),
        ("conv_size", "mamba-d-conv", 4),
    ):
        t.put(f"{_MAMBA}.{ours}", t.count(flag, usual), flag)
    if t.count("mamba-d-ssm", heads * head_dim) != heads * head_dim:
        t.refuse("All of a Mamba layer's channels go through its recurrence here.", "mamba-d-ssm")
    if is_mindspeeds:  # which clamps the step in every pass, and not only at the start
        t.put(f"{_MAMBA}.min_step", 0.001, "spec")
        t.put(f"{_MAMBA}.max_step", 0.1, "spec")


def _qwen3_next(t: Translation) -> None:
    every = "full-attention-interval"
    interval = int(t.number(every))
    if spec_name(t) != "qwen3_next":
        if interval:
            t.refuse("Only the --spec of Qwen3-Next builds such layers.", every)
        return
    t.put("model.attention_gate", True, "spec")
    if interval <= 1:
        return
    mixers = ["gated_deltanet"] * (t.count(every) - 1) + ["attention"]
    t.put("model.mixers", mixers[: t.size("model.n_layers")], every)
    options = "model.part_options.gated_deltanet"
    t.put(f"{options}.conv_size", t.count("mamba-d-conv", 4), "mamba-d-conv")
    for ours, flag in _DELTANET_SIZES.items():
        if flag in t:
            t.copy(f"{options}.{ours}", flag)
        else:
            t.need(f"{options}.{ours}", "It is missing.", flag)


def _further_tokens(t: Translation) -> None:
    depth, weight = t.first("mtp-num-layers", "num-nextn-predict-layers"), "mtp-loss-scaling-factor"
    if not (t.number(depth) and t.number(weight, 0.1)):
        return
    t.copy("model.mtp.depth", depth)
    t.copy("model.mtp.loss_weight", weight)
    t.notes.append(
        "As in Megatron, the MTP modules read hidden states after the final norm, and no target "
        "lies in a later document. MindSpeed reads them before it, and lets targets cross."
    )
