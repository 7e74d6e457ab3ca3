"""The flags of learned and rotary positions, and of the ways to stretch the latter."""

import math

from bytelatent.convert.translation import Translation, as_number

_POSITIONS = {
    "learned_absolute": "learned",
    "absolute": "learned",
    "alibi": "alibi",
    "none": "none",
}
_POSITIONS |= {"rope": "rope", "rotary": "rope", "yarn": "rope"}
_BASES = ("rotary-base", "rope-theta", "rotary-position-embeddings-theta")
_ORIGINAL = ("rope-scaling-original-max-position-embeddings", "original-max-position-embeddings")
_SCALING = "model.rope_scaling"
_USUAL_FACTOR = 8  # Megatron's default of --rope-scaling-factor, which MindSpeed inherits


def translate(t: Translation) -> None:
    t.choose("model.positions", "position-embedding-type", _POSITIONS, "learned_absolute")
    if t.is_on("use-rotary-position-embeddings"):
        t.put("model.positions", "rope", "use-rotary-position-embeddings")
    if t.is_on("no-position-embedding") and t.ours.get("model.positions") == "learned":
        t.put("model.positions", "none", "no-position-embedding")
    if t.number("max-position-embeddings") == t.size("data.seq_len"):
        t.put("model.max_seqlen", None, "max-position-embeddings")  # which is data.seq_len
    else:
        t.copy("model.max_seqlen", "max-position-embeddings")
    if t.ours.get("model.positions") != "rope":
        for ours in ("model.rope_theta", "model.rope_fraction"):
            t.ours.pop(ours, None)
        t.skip("Positions are not rotary.", *_BASES, "rotary-percent")
        return
    if t.is_on("use-glm-rope"):
        t.put("model.rope_fraction", 0.5, "use-glm-rope")
    if t.number("partial-rotary-factor"):
        t.copy("model.rope_fraction", "partial-rotary-factor")
    _dynamic_base(t)
    _scaling(t)


def _dynamic_base(t: Translation) -> None:
    """MindSpeed raises the base once, by how far the rows exceed the longest position."""
    factor, rows = t.number("dynamic-factor", 1), t.size("data.seq_len")
    excess = rows / t.count("max-position-embeddings", rows)
    if factor > 1 and excess > 1:
        width = t.size("model.head_dim", t.size("model.dim") // t.size("model.n_heads"))
        growth = (factor * excess - factor + 1) ** (width / max(1, width - 2))
        t.put("model.rope_theta", t.number(t.first(*_BASES), 10000) * growth, "dynamic-factor")


def _scaling(t: Translation) -> None:
    if (linear := "rotary-seq-len-interpolation-factor") in t:
        t.put(f"{_SCALING}.rope_type", "linear", linear)
        t.copy(f"{_SCALING}.factor", linear)
    is_latent = "model.mla.kv_rank" in t.ours
    is_yarn = t.text("rope-type", "yarn" * is_latent) == "yarn"  # Megatron-LM's default
    is_yarn |= t.text("position-embedding-type") == "yarn"
    if is_yarn and t.number("rotary-scaling-factor", 1) > 1:
        _megatrons_yarn(t)
        return
    if t.text("rope-scaling-type") == "plm":
        t.skip("It gives the plain frequencies.", "rope-scaling-type")
        return
    readers = {"llama3": _llama3, "yarn": _mindspeeds_yarn, "longrope": _longrope}
    usual = "llama3" * t.is_on("use-rope-scaling")
    kind = t.choose(f"{_SCALING}.rope_type", "rope-scaling-type", {k: k for k in readers}, usual)
    if kind in readers:
        t.credit(f"{_SCALING}.rope_type", "use-rope-scaling")
        original = 8192 if usual else None
        t.copy(f"{_SCALING}.original_max_position_embeddings", t.first(*_ORIGINAL), original)
        readers[kind](t)


def _llama3(t: Translation) -> None:
    t.copy(f"{_SCALING}.factor", "rope-scaling-factor", _USUAL_FACTOR)
    t.copy(f"{_SCALING}.low_freq_factor", "low-freq-factor")
    t.copy(f"{_SCALING}.high_freq_factor", "high-freq-factor")


def _put_ratio_of_lengths(t: Translation) -> None:
    original = t.first(*_ORIGINAL)
    ratio = t.count("max-position-embeddings", t.size("data.seq_len")) / t.count(original)
    t.put(f"{_SCALING}.factor", ratio, original, "max-position-embeddings")
    t.skip("MindSpeed takes the ratio of the two lengths in its place.", "rope-scaling-factor")


def _longrope(t: Translation) -> None:
    _put_ratio_of_lengths(t)
    for flag in ("long-factor", "short-factor"):
        t.put(f"{_SCALING}.{flag.replace('-', '_')}", as_number(t.text(flag).split(",")), flag)
    is_long = t.size("data.seq_len") > t.count(t.first(*_ORIGINAL))
    t.copy(f"{_SCALING}.attention_factor", "long-mscale" if is_long else "short-mscale")


def _mindspeeds_yarn(t: Translation) -> None:
    if "model.mla.kv_rank" in t.ours:
        factor = t.number("rope-scaling-factor", _USUAL_FACTOR)
        t.put(f"{_SCALING}.factor", factor, "rope-scaling-factor")
    else:
        _put_ratio_of_lengths(t)
    t.copy(f"{_SCALING}.beta_fast", t.first("beta-fast", "rope-scaling-beta-fast"))
    t.copy(f"{_SCALING}.beta_slow", t.first("beta-slow", "rope-scaling-beta-slow"))
    _yarn_amplitudes(t, "rope-scaling-mscale", "rope-scaling-mscale-all-dim")


def _megatrons_yarn(t: Translation) -> None:
    t.put(f"{_SCALING}.rope_type", "yarn", "rope-type", "rotary-scaling-factor")
    t.copy(f"{_SCALING}.factor", "rotary-scaling-factor")
    original = t.first("yarn-original-max-position-embeddings", *_ORIGINAL)
    t.copy(f"{_SCALING}.original_max_position_embeddings", original, 4096)
    t.copy(f"{_SCALING}.beta_fast", "yarn-beta-fast")
    t.copy(f"{_SCALING}.beta_slow", "yarn-beta-slow")
    if t.is_on(flag := "no-yarn-correction-range-round-to-int"):
        t.put(f"{_SCALING}.truncate", False, flag)
    _yarn_amplitudes(t, "mscale", "mscale-all-dim")


def _yarn_amplitudes(t: Translation, of_rotated: str, of_all: str) -> None:
    """As in DeepSeek-V2, one flag scales the rotated dimensions, and the other all of them."""
    growth = 0.1 * math.log(max(1, t.ours[f"{_SCALING}.factor"]))
    rotated, whole = 1 + growth * t.number(of_rotated, 1), 1 + growth * t.number(of_all)
    t.put(f"{_SCALING}.attention_factor", rotated / whole, of_rotated, of_all)
    if "model.mla.kv_rank" in t.ours:
        t.put("model.attention_scale", whole**2 / t.size("model.head_dim") ** 0.5, of_all)
