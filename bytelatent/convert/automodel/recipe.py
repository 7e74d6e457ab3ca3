"""Reads a recipe of NeMo Automodel, and tells which of our objectives it asks for."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bytelatent.convert import families
from bytelatent.convert.automodel import data, layout, lora, model, optimizer
from bytelatent.convert.automodel.keys import OTHER_METHODS, TABLE
from bytelatent.convert.translation import LEFT_OPEN, Request, Translation
from bytelatent.core.nested import leaves

_FINE_TUNING = "TrainFinetuneRecipeForNextTokenPrediction"
_BENCHMARK = "BenchmarkingRecipeForNextTokenPrediction"
_DISTILLATION = "KnowledgeDistillationRecipeForNextTokenPrediction"
_OBJECTIVES = {
    _FINE_TUNING: "sft",
    _BENCHMARK: "sft",
    _DISTILLATION: "distill",
    "DiffusionGemmaSFTRecipe": "block_diffusion",
}
# $NAME, ${NAME}, ${NAME,default} and the last two with oc.env: before the name.
_VARIABLE = re.compile(r"\$\{(?:oc\.env:)?\s*([^},]+?)\s*(?:,\s*([^}]*))?\}|\$([A-Za-z_]\w*)")


def translate(recipe: dict[Any, Any], request: Request) -> Translation:
    theirs = {key: _plain(key, value, request.variables) for key, value in leaves(recipe).items()}
    t = Translation("an Automodel recipe", TABLE, theirs, request)
    if _needs_another_method(t):
        return t
    _objective(t)
    family = model.translate(t)
    data.translate(t, (request.path.parent if request.path else Path()).absolute())
    optimizer.translate(t)
    lora.translate(t, family)
    layout.translate(t)
    t.copy("seed", t.first("seed", "rng.seed"))
    if _kind(t) == _DISTILLATION:
        _distillation(t)
    if _kind(t) == _BENCHMARK:
        _benchmark(t)
    return t


def _plain(key: str, value: Any, variables: Mapping[str, str]) -> Any:
    """A value as Automodel's loader leaves it, with classes and types known by their last name."""
    if not isinstance(value, str) or key.endswith("chat_template"):
        return value
    for match in _VARIABLE.finditer(value):
        if (found := variables.get(match[1] or match[3], match[2])) is None:
            return LEFT_OPEN
        value = value.replace(match[0], found, 1)
    if key.endswith(("_target_", "_dtype", "collate_fn")) or key == "recipe":
        words = value.split(".")  # Modules move between releases.
        return ".".join(words[-2:] if words[-1].startswith("from_") else words[-1:])
    return None if value in ("none", "None") else value


def _kind(t: Translation) -> str:
    return t.text(t.first("recipe", "recipe._target_"), _FINE_TUNING)


def _needs_another_method(t: Translation) -> bool:
    """If so, only the key that says so is refused, since the others would bury it."""
    for key in t.theirs:
        for pattern, method in OTHER_METHODS.items():
            if re.match(pattern, f"{key}={t.theirs[key]}"):
                t.skip("It is not read, since the recipe's method is missing.", *t.known)
                t.lack(method, f"It asks for {method}, which this trainer does not have.", key)
                return True
    return False


def _objective(t: Translation) -> None:
    key = t.first("recipe", "recipe._target_")
    objective = t.choose("objective.name", key, _OBJECTIVES, _FINE_TUNING)
    t.choose("objective.name", "dllm.mode", {"block_diffusion": "block_diffusion"})
    if data.is_running_text(t) and objective == "sft":
        t.put("objective.name", "next_token", "dataset._target_")
    elif data.is_running_text(t) and objective == "distill":
        t.put("objective.records", "text", "dataset._target_")


def _distillation(t: Translation) -> None:
    """Automodel minimises (1 - r) CE + r T² KL, and we KL + w CE, which is 1 / (r T²) of that."""
    teacher = "teacher_model.pretrained_model_name_or_path"
    ratio, temperature = t.number("kd_ratio", 0.5), t.number("kd_loss_fn.temperature", 1)
    if teacher not in t:
        t.need("objective.teacher", "The recipe names no teacher.", teacher)
    t.copy("objective.teacher", teacher)
    families.check_family(t, teacher, "objective.teacher")
    t.put("objective.temperature", temperature, "kd_loss_fn.temperature")
    if not 0 < ratio <= 1 or temperature <= 0:
        key = "kd_ratio" if temperature > 0 else "kd_loss_fn.temperature"
        t.refuse("Distillation needs a kd_ratio in (0, 1], and a positive temperature.", key)
        return
    scale = ratio * temperature**2
    t.put("objective.label_weight", (1 - ratio) / scale, "kd_ratio")
    if scale != 1:
        _rescale_optimizer(t, scale)


def _rescale_optimizer(t: Translation, scale: float) -> None:
    """A loss's scale reaches Adam's update only through what its gradient is set against."""
    theirs = {"optim.clip": t.number("clip_grad_norm.max_norm", 1)}
    epsilon = t.number("optimizer.eps", 1e-8)
    if t.ours.get("optim.name") == "adam_l2":  # Its weight decay is added to the gradient.
        theirs["optim.weight_decay"] = t.ours["optim.weight_decay"]
        theirs["optim.options.eps"] = epsilon
    else:
        theirs["optim.epsilon"] = epsilon
    for key, value in theirs.items():
        t.put(key, value / scale, "kd_ratio")
    t.notes.append(
        f"The loss is {1 / scale:g} times Automodel's. So are {' and '.join(theirs)}, "
        "which leaves the updates the same."
    )


def _benchmark(t: Translation) -> None:
    """Its loop only steps the optimizer."""
    t.put("optim.clip", None, "recipe")
    t.skip("Automodel's benchmarks do not clip.", "clip_grad_norm.max_norm")
    t.ours.pop("model.routing.bias_rate", None)
