"""adapter_config.json. No setting is passed over unless it is known to change nothing."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from bytelatent.core.errors import UserError
from bytelatent.system.files import read_json

MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload, and give the merged model."

_UNREAD = {
    # Bookkeeping, and what matters only in training.
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config"),
    *("megatron_core", "merge_weights"),
    # The tensors tell these: which biases were trained, and which way a matrix lies.
    *("bias", "fan_in_fan_out"),
    # Options of a method that another key turns on.
    *("qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config"),
    "lora_ga_config",
}
# The other starts, such as PiSSA's, OLoRA's and LoftQ's, also change the base model's weights.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

Names = list[str] | re.Pattern[str] | None


class PeftSettings(BaseModel):
    """The keys that we follow, with PEFT's defaults."""

    model_config = ConfigDict(frozen=True, extra="allow")

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool | None = False
    init_lora_weights: bool | str = True
    target_modules: Names = None
    exclude_modules: Names = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            settings = cls.model_validate(read_json(path))
        except ValidationError as error:
            problem = error.errors()[0]
            if not problem["loc"]:
                raise UserError(f"{path} is not a JSON object. Restore it from a copy.") from None
            key, value = problem["loc"][0], problem["input"]
            if problem["type"] == "missing":
                raise UserError(f"{path} has no {key}. Restore it from a copy.") from None
            if problem["type"] == "literal_error":
                raise _unsupported(path, f"{key}={value}") from None
            raise UserError(f"{path} has {key}={value!r}: {problem['msg']}. Mend it.") from None
        for key, value in (settings.model_extra or {}).items():
            if value and key not in _UNREAD:
                raise _unsupported(path, f"{key}={value}")
        if str(settings.init_lora_weights).lower() not in _STARTS_THAT_KEEP_THE_BASE:
            raise _unsupported(path, f"init_lora_weights={settings.init_lora_weights}")
        return settings

    def rank_of(self, module: str) -> int:
        patterns = (self.rank_pattern or {}).items()
        return next((rank for pattern, rank in patterns if _ends_in(module, pattern)), self.r)

    def scale_of(self, module: str) -> float:
        patterns = (self.alpha_pattern or {}).items()
        own = (alpha for pattern, alpha in patterns if _ends_in(module, pattern))
        return next(own, self.lora_alpha) / self.rank_of(module) ** (0.5 if self.use_rslora else 1)

    def targets(self, module: str) -> bool:
        """Whether PEFT gives it an adapter. Without a list, its choice depends on the family."""
        targets = self.target_modules
        if _is_among(module, self.exclude_modules):
            return False
        if isinstance(targets, re.Pattern):
            return targets.pattern == "all-linear" or _is_among(module, targets)
        if not targets or module in targets:
            return True
        chosen = self.layers_to_transform
        layers = [chosen] if isinstance(chosen, int) else chosen
        is_in_layers = not layers or any(f".{layer}." in module for layer in layers)
        return is_in_layers and _is_among(module, targets)

    def trains_a_copy_of(self, module: str) -> bool:
        return module.endswith(tuple(self.modules_to_save or ()))

    def trained_tokens_of(self, module: str) -> list[int] | None:
        tokens = self.trainable_token_indices
        if isinstance(tokens, dict):
            return next((ids for name, ids in tokens.items() if module.endswith(name)), None)
        return tokens


def _is_among(module: str, names: Names) -> bool:
    if isinstance(names, re.Pattern):
        return names.fullmatch(module) is not None
    return any(f".{module}".endswith(f".{name}") for name in names or ())


def _ends_in(module: str, pattern: re.Pattern[str]) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern.pattern})", module) is not None


def _unsupported(path: Path, setting: str) -> UserError:
    return UserError(
        f"{path} has {setting}. Only plain LoRA of a language or reward model is supported. "
        + MERGE_WITH_PEFT
    )
