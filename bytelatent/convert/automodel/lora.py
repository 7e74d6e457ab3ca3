"""The `peft` section. Its patterns name transformers' modules, which become our targets."""

import re

from bytelatent.convert import families
from bytelatent.convert.translation import Translation

_PATTERNS, _EXCLUDED = "peft.target_modules", "peft.exclude_modules"
# A block's module -> the targets that cover its matrix.
Modules = dict[str, str]
_ATTENTION = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "out"}
_FEED_FORWARD = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_LATENT_ATTENTION = {"q_a_proj": "query", "q_b_proj": "query", "o_proj": "out"}
_LATENT_ATTENTION |= {"kv_a_proj_with_mqa": "key value", "kv_b_proj": "key value"}
_RECURRENT_INPUTS = "query key value gate"


def translate(t: Translation, family: str | None) -> None:
    if not t.has_section("peft"):
        if t.is_on("quantization.load_in_4bit"):
            t.refuse("Only LoRA's frozen weights are quantized.", "quantization.load_in_4bit")
        return
    t.copy("lora.rank", "peft.dim", 8)
    t.credit("lora.rank", "peft._target_")
    if t.is_on("quantization.load_in_4bit"):
        t.put("lora.quantize", "nf4", "quantization.load_in_4bit")
    if t.number("peft.dropout") and t.text("peft.dropout_position", "post") != "pre":
        t.notes.append("lora.dropout drops an adapter's inputs, and Automodel's its outputs.")
    _initial_values(t)
    if family in ("gpt2", "bloom"):
        t.need("lora.targets", f"The modules of {family} are not converted.", _PATTERNS)
    elif "lora.targets" not in t.overrides:
        _targets(t, _modules_of(family))
    targets = t.final_value("lora.targets", [])
    if t.is_on("peft.moe_rank_scaling") and "experts" in targets:
        reason = "All adapters have one rank, and this gives the experts a smaller one."
        t.refuse(reason, "peft.moe_rank_scaling")


def _initial_values(t: Translation) -> None:
    """Ours have PEFT's deviation, 1 / sqrt(3 inputs). Xavier's is sqrt(2 / (inputs + rank))."""
    key = "peft.lora_A_init"
    t.skip("An adapter starts at PEFT's scale here.", key)
    if t.text(key, "xavier") == "xavier":  # Automodel takes any other name for PEFT's.
        t.notes.append(
            "An adapter's matrix A starts at PEFT's scale, and Automodel's xavier is about 2.4 "
            "times that. So at the same rate, the first updates change the model less here. "
            "2.4 times lora.alpha makes up for that."
        )


def _modules_of(family: str | None) -> Modules:
    def under(parent: str, modules: Modules) -> Modules:
        return {f"{parent}.{name}": targets for name, targets in modules.items()}

    if family == "phi3":
        fused = {"self_attn.qkv_proj": "query key value", "mlp.gate_up_proj": "gate up"}
        return fused | {"self_attn.o_proj": "out", "mlp.down_proj": "down"}
    if family == "nemotron_h":
        mamba = {"in_proj": _RECURRENT_INPUTS, "out_proj": "out", "experts": "experts"}
        return under("mixer", _ATTENTION | mamba | {"up_proj": "up", "down_proj": "down"})
    is_latent = family in ("deepseek_v2", "deepseek_v3")
    modules = under("self_attn", _LATENT_ATTENTION if is_latent else _ATTENTION)
    modules |= under("mlp", _FEED_FORWARD)
    if family in (*families.WITH_EXPERTS, "diffusion_gemma"):
        modules["mlp.experts"] = "experts"
    if families.RECURRENT_MIXERS.get(family or "") == "gated_deltanet":
        modules |= under("linear_attn", {"in_proj_qkvz": _RECURRENT_INPUTS, "out_proj": "out"})
    return modules


def _matches(pattern: str, path: str) -> bool:
    """As in Automodel, a dot is any character, and a star any text."""
    pieces = (re.escape(piece).replace(r"\.", ".") for piece in re.split(r"\.?\*+", pattern))
    return re.fullmatch(".*".join(pieces), path) is not None


def _is_adapted(t: Translation, path: str) -> bool:
    if _PATTERNS in t and t.words(_PATTERNS):
        return any(_matches(pattern, path) for pattern in t.words(_PATTERNS))
    if t.is_on("peft.match_all_linear") or t.words(_EXCLUDED):
        is_linear = not path.endswith(".experts")
        return is_linear and not any(_matches(pattern, path) for pattern in t.words(_EXCLUDED))
    return path.endswith("_proj")


def _targets(t: Translation, modules: Modules) -> None:
    # The layer's number is one that no pattern names, so one for single layers matches nothing.
    paths = {name: f"model.layers.N.{name}" for name in modules}
    for key in (_PATTERNS, _EXCLUDED):
        for pattern in t.words(key):
            is_idle = key == _EXCLUDED and "layers" not in pattern
            if not (is_idle or any(_matches(pattern, p) for p in [*paths.values(), "lm_head"])):
                reason = f"{pattern} is none of {', '.join(modules)} in every layer."
                t.need("lora.targets", reason, key)
    adapted = [name for name in modules if _is_adapted(t, paths[name])]
    targets = list(dict.fromkeys(word for name in adapted for word in modules[name].split()))
    t.put("lora.targets", targets, _PATTERNS, _EXCLUDED, "peft.match_all_linear")

    besides = [n for n in modules if n not in adapted and set(modules[n].split()) & set(targets)]
    if "mixer.out_proj" in besides:
        # An adapter starts at zero, so a frozen one is as good as none.
        besides.remove("mixer.out_proj")
        t.put("optim.groups", [{"match": "*.mixer.out.adapter.*", "frozen": True}], _EXCLUDED)
    if besides:
        t.notes.append(f"lora.targets also covers {', '.join(besides)}, unlike the recipe.")
    if fused := [name for name in adapted if " " in modules[name] and ".kv_" not in name]:
        t.notes.append(f"Each part of {', '.join(fused)} has an adapter of its own here.")
    if _is_adapted(t, "lm_head"):
        t.notes.append(
            "Automodel gives lm_head an adapter too. Here the head is frozen, unless lora.trained "
            "names it."
        )
