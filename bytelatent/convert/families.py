"""What a model's name on the hub tells of it, since a conversion fetches nothing."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bytelatent.convert.translation import Translation
from bytelatent.pretrained.hf.families import family_names, is_family
from bytelatent.pretrained.hf.settings import text_settings
from bytelatent.system.files import read_json
from bytelatent.system.hub import is_hub_name

# A pattern -> a model_type, or words for a relative that we lack. The first match counts, so a
# relative stands before the family whose name it contains.
FAMILIES = {
    r"vision|-vl\b|omni|llava": "vision-language",
    r"llama-?4": "llama4",
    r"phi.*(moe|small)": "phimoe or phi3small",
    r"phi-(1|2)": "phi",
    r"phi-[34]": "phi3",
    r"diffusion-?gemma": "diffusion_gemma",
    r"gemma-?3n": "gemma3n",
    r"gemma-?4": "gemma4",
    r"gemma-3-|functiongemma": "gemma3_text",
    r"gemma-2-": "gemma2",
    r"gemma-(1\.1-)?\db": "gemma",
    r"olmo.*hybrid": "olmo_hybrid",
    r"olmo-2-": "olmo2",
    r"olmo-3[-.]": "olmo3",
    r"llama.*nemotron-(super|ultra|51b)": "nemotron-nas",
    r"llama.*nemotron": "llama",
    r"nemotron-3-(super|ultra)": "nemotron_h with latent experts",
    r"nemotron-h\b|nemotron-nano-\d+b-v2|nemotron-3-nano|nemotron-3\.5-lightning": "nemotron_h",
    r"nemotron": "nemotron",
    r"qwen3[._][568].*-a\d+b": "qwen3_5_moe_text",
    r"qwen3[._][568]": "qwen3_5_text",
    r"qwen3[._]\d": "qwen3.x",
    r"qwen3.*next": "qwen3_next",
    r"qwen3.*-a\d+b": "qwen3_moe",
    r"qwen3": "qwen3",
    r"qwen(1\.5|2).*(moe|-a\d+b)": "qwen2_moe",
    r"qwen(1\.5|2)|qwq|distill-qwen": "qwen2",
    r"smollm3": "smollm3",
    r"glm-4\.7-flash": "glm4_moe_lite",
    r"glm-4\.[567](-air)?(-base)?$": "glm4_moe",
    r"glm-5": "glm_moe_dsa",
    r"gpt-oss": "gpt_oss",
    r"mamba2|mamba-codestral": "mamba2",
    r"granite-4\.0": "granitemoehybrid",
    r"granite-3": "granite",
    r"minimax-m2": "minimax_m2",
    r"llama|smollm2?-|deepseek-(llm|coder-\d)|vicuna|\byi-|falcon3|seed-coder": "llama",
    r"deepseek-(coder-)?v2": "deepseek_v2",
    r"deepseek-v3\.?2": "deepseek_v32",
    r"deepseek-v4": "deepseek_v4",
    r"deepseek-(v3|r1)|moonlight": "deepseek_v3",
    r"kimi-k2": "kimi_k2",
    r"mixtral": "mixtral",
    r"ministral-3|devstral-(small-)?2-": "ministral3",
    r"mistral.*(small-4|large-3)": "mistral4",
    r"mistral.*3\.[12]": "mistral3",
    r"mistral|zephyr": "mistral",
    r"gpt2": "gpt2",
    r"bloom": "bloom",
}
# The models whose very sizes a preset has. With it, the run can be planned and shrunk offline.
PRESETS = {
    r"minimax-m2": "minimax_m2",
    r"diffusiongemma-26b": "diffusion_gemma_26b",
    r"deepseek-(v3|r1)(?!.*(distill|qwen))": "deepseek_v3",
    r"qwen3-30b-a3b(-base)?$": "qwen3_moe_30b",
    r"qwen3-next-80b": "qwen3_next_80b",
    r"qwen3-0\.6b$": "qwen3_600m",
    r"qwen2\.5-0\.5b": "qwen2_500m",
    r"gpt-oss-20b": "gpt_oss_20b",
    r"mixtral-8x7b": "mixtral_8x7b",
    r"mistral-7b-v0\.1": "mistral_7b",
    r"llama-3\.2-1b": "llama3_1b",
    r"gemma-2-2b": "gemma2_2b",
    r"smollm2-135m": "smollm2_135m",
    r"(^|/)gpt2$": "gpt2",
}
WITH_SELECTION_BIAS = ("deepseek_v3", "glm4_moe", "minimax_m2")
# Automodel's own code for these adds a balance loss, by the router_aux_loss_coef of config.json.
WITH_BALANCE_LOSS = ("qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "gpt_oss")
WITH_EXPERTS = (*WITH_SELECTION_BIAS, *WITH_BALANCE_LOSS, "mixtral", "qwen2_moe", "deepseek_v2")
# A family -> the mixer that it has beside attention.
RECURRENT_MIXERS = {
    "nemotron_h": "mamba2",
    "granitemoehybrid": "mamba2",
    "qwen3_next": "gated_deltanet",
    "qwen3_5_text": "gated_deltanet",
    "qwen3_5_moe_text": "gated_deltanet",
}


def told_by_name(origin: str, patterns: Mapping[str, str]) -> str | None:
    """An owner on the hub says nothing: mistralai has models of several families."""
    name = (origin.rpartition("/")[2] if is_hub_name(origin) else origin.rstrip("/")).lower()
    return next((patterns[pattern] for pattern in patterns if re.search(pattern, name)), None)


def check_family(t: Translation, key: str, ours: str) -> str | None:
    """Weights are not fetched, so a folder's config.json or else the name must tell."""
    origin = str(t.overrides.get(ours) or t.text(key))
    family = told_by_name(origin, FAMILIES)
    if settings := stored_settings(origin):
        family = str(settings.get("model_type"))
    elif not origin:
        return None
    elif family is None and (ours in t.overrides or not is_hub_name(origin)):
        t.notes.append(f"The family of {origin} is checked when the run starts.")
        return None
    if family is not None and is_family(family):
        return family
    kind = f"is of the family {family}, which is" if family else "has the name of"
    t.lack(
        f"the family {family or f'of {origin}'}",
        f"{origin} {kind} none of our families ({', '.join(family_names())}). If its name only "
        f"hides that it is one, give it as {ours}=..., by name or as a folder.",
        key,
    )
    return None


def stored_settings(origin: str) -> dict[str, Any]:
    file = Path(origin, "config.json").expanduser()
    settings = text_settings(read_json(file)) if origin and file.is_file() else {}
    return settings if isinstance(settings, dict) else {"model_type": None}


def stand_in_for_weights(t: Translation, origin: str, family: str | None) -> None:
    """init_from replaces these settings. They keep the kind of model under +scale=tiny."""
    if family and (preset := told_by_name(origin, PRESETS)):
        t.presets["model"] = preset
        return
    if family in WITH_SELECTION_BIAS:
        t.put("model.moe.selection_bias", True)
    elif family in WITH_EXPERTS or t.size("distributed.ep_size") > 1:
        t.put("model.moe", {})
    if family in RECURRENT_MIXERS:
        t.put("model.mixers", [RECURRENT_MIXERS[family], "attention"])
