"""DeepSpeed's own file of settings, in which Megatron-DeepSpeed turns some methods on."""

import json
import re
from fnmatch import fnmatchcase

import yaml

from bytelatent.convert.shell_files import Files
from bytelatent.convert.shell_values import UNKNOWN
from bytelatent.convert.tables import Table
from bytelatent.convert.translation import Request, Translation, as_number
from bytelatent.core.errors import UserError
from bytelatent.core.nested import leaves
from bytelatent.system.yaml_limits import check_yaml

# The switches of a method that we lack -> that method.
_LACKING = {
    "curriculum_learning.enabled": "a curriculum of row lengths",
    "data_efficiency.*.curriculum_learning.enabled": "a curriculum of examples",
    "data_efficiency.*.random_ltd.enabled": "random dropping of tokens in layers",
    "compression_training.*.enabled": "DeepSpeed's quantization and pruning",
    "progressive_layer_drop.enabled": "progressive dropping of layers",
}
_OFFLOAD = "zero_optimization.offload_optimizer.device"
TABLE = Table(
    copied={},
    derived={
        "optim.clip": "gradient_clipping",
        "data.global_batch_size": "train_batch_size",
        "distributed.offload_optimizer": _OFFLOAD,
    },
    idle={
        "Megatron's flags give it.": """train_micro_batch_size_per_gpu gradient_accumulation_steps
            fp16.* bf16.* bfloat16.* optimizer.* activation_checkpointing.* dataloader_drop_last""",
        "It tunes sharding, messages or offloading. The result is the same.": """
            zero_* aio.* prescale_gradients gradient_predivide_factor communication_data_type
            data_types.* pipeline.* sparse_gradients checkpoint.* compile.*""",
        "It only affects what is logged or profiled.": """steps_per_print wall_clock_breakdown
            dump_state memory_breakdown flops_profiler.* comms_logger.* tensorboard.* wandb.*
            csv_monitor.* timers.*""",
        "It only tunes a method that `enabled` turns on.": """curriculum_learning.*
            data_efficiency.* compression_training.* progressive_layer_drop.*""",
    },
    unsupported={"Give the schedule with Megatron's flags.": "scheduler.*"},
    prefix="deepspeed:",
)


def translate(t: Translation, name: str, files: Files, request: Request) -> None:
    """Adds the file `name` to `t`, the translation of the flags."""
    if (text := files.read(name)) is None:
        t.notes.append(
            f"DeepSpeed's file {UNKNOWN.sub('...', name)} was not found. Check that it sets no "
            "schedule, curriculum or compression."
        )
        return
    settings = _parse(text, name)
    file = Translation("DeepSpeed's file", TABLE, settings, request)
    for key, value in settings.items():
        method = next((what for name, what in _LACKING.items() if fnmatchcase(key, name)), None)
        if method and str(value).lower() != "false" and key not in request.ignore:
            file.lack(method, f"We do not have {method}.", key)
    if "gradient_clipping" in file:
        file.put("optim.clip", file.number("gradient_clipping") or None, "gradient_clipping")
    elif t.ours["optim.clip"]:
        t.notes.append(
            "Gradients are clipped as --clip-grad says. DeepSpeed itself clips only by "
            "gradient_clipping, which its file lacks: for that, set optim.clip=null."
        )
    if file.text(_OFFLOAD, "none") != "none":
        file.put("distributed.offload_optimizer", True, _OFFLOAD)
    rows, flagged = as_number(file.text("train_batch_size")), t.ours.get("data.global_batch_size")
    if isinstance(rows, int) and flagged in (None, rows):
        file.put("data.global_batch_size", rows, "train_batch_size")
    elif isinstance(rows, int):
        file.need("data.global_batch_size", f"The flags give {flagged}.", "train_batch_size")
    elif flagged:
        file.skip("Megatron's flags give it.", "train_batch_size")
    t.lacking += file.lacking
    t.enclose_in(file)


def _parse(text: str, name: str) -> dict[str, object]:
    """By dotted keys. Read as YAML, it may hold a template's bare words and unknown values."""
    text = re.sub(r'"[^"\n]*"|⟦[^⟧]*⟧', _as_string, text).replace("\t", " ")
    check_yaml(text, name)
    try:
        settings = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"DeepSpeed's file {name} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"DeepSpeed's file {name} must hold a JSON object.")
    return leaves(settings)


def _as_string(found: re.Match[str]) -> str:
    return found[0] if found[0].startswith('"') else json.dumps(found[0], ensure_ascii=False)
