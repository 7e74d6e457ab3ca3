"""The keys of the commands other than apps.train."""

import difflib
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from bytelatent.config.compose import compose, load_config, rewrite_for_run
from bytelatent.config.file_names import with_names_restored
from bytelatent.config.keys import all_keys, validate
from bytelatent.config.overrides import (
    LAYERS,
    given_values,
    keeping_text,
    parse,
    rewrite,
    rewrite_value,
    text_given,
)
from bytelatent.config.schema import Name, RunConfig
from bytelatent.core.errors import UserError
from bytelatent.core.nested import look_up, merged_at, replaced_at
from bytelatent.core.schema import Precision, Section, Weights
from bytelatent.data.config import SourcesConfig, TokenizerConfig
from bytelatent.evaluation.config import EvalConfig
from bytelatent.generation.config import GeneratorConfig, Sampling
from bytelatent.launchers.config import LocalLauncher, SlurmLauncher
from bytelatent.planning.config import PlanConfig
from bytelatent.preparation.config import PreparationConfig
from bytelatent.pretrained.locate import locate
from bytelatent.system.plugins import load_plugins

Command = TypeVar("Command", bound=Section)
_VERBATIM = ("prompt", "system")
# A model on the hub that experiments start from -> the preset of the same architecture.
_PRESETS = {"HuggingFaceTB/SmolLM2-135M-Instruct": "smollm2_135m"}


class TextConfig(Section):
    tokenizer: TokenizerConfig | None = None
    """Takes the place of the model's own, or of one that its files lack."""


class ModelCommand(Section):
    model_path: Name
    """A run folder, one checkpoint, a Hugging Face folder, a hub name or a Lingua checkpoint."""
    plugins: list[Name] = []
    """Python files that register the model's own parts. No other file is ever run."""
    weights: Weights = "last"
    """average takes the running average of a run that had optim.average.decay."""
    data: TextConfig = TextConfig()


class HeldOutConfig(TextConfig, SourcesConfig):
    """Each source with a positive weight gets a validation loss."""


class EvalCommand(ModelCommand):
    dump_dir: Name
    """The folder whose evals.jsonl gets the results. With checkpoints=all, by default the run."""
    checkpoints: Literal["newest", "all"] = "newest"
    """all scores each kept checkpoint of a run, on the tasks that dump_dir lacks for its step."""
    data: HeldOutConfig = HeldOutConfig()
    eval: EvalConfig = EvalConfig()


class GenerateCommand(Sampling, GeneratorConfig, ModelCommand):
    prompt: str | None = None
    """Taken verbatim. Unset, standard input is read: as one prompt, or in a chat, line by line."""
    prompts_file: Name | None = None
    """A .txt with a prompt on each line, or JSONL, CSV or Parquet with prompt or messages."""
    out: Name | None = None
    """A new JSONL file for those records, each with its completion. Unset, standard output."""
    seed: int | None = None
    """Repeats a sample."""
    chat: bool = False
    """Answer through the tokenizer's chat template."""
    system: str | None = None
    """The chat's system message, taken verbatim."""
    history_turns: NonNegativeInt | None = None
    """Earlier exchanges that the chat remembers. Unset, all that fit the context."""
    patches_out: str | None = None
    """Byte models: a .png, .svg or .pdf file, for a picture of the text's entropies and patches."""
    show_canvas: bool = False
    """Block diffusion: in a terminal, show each canvas converge, with accepted tokens in green."""


class ExportCommand(ModelCommand):
    model_path: Name | Annotated[list[Name], Field(min_length=1)]  # type: ignore[assignment]
    """A run, checkpoint, Hugging Face folder or hub name. A list of them gives their mean."""
    out: Name
    """The new folder."""
    format: Literal["transformers", "checkpoint"] = "transformers"
    """checkpoint writes the weights alone in our own format, which holds any model."""
    dtype: Precision = "fp32"
    """Of the stored weights."""
    shard_gb: PositiveFloat = 5.0
    """Largest size of a whole model's safetensors files."""
    merge: bool = True
    """Add a LoRA run's adapters to the weights. false writes them alone, in PEFT's format."""
    verify: bool = True
    """Compare a whole model's logits and tokens with transformers', if it is there and they fit."""


class ReportCommand(Section):
    out: Name | None = None
    """The page. Unset, report.html in the folder, or for several folders in the current one."""
    metric: Name | None = None
    """Ranks the runs: a metric, or an evaluation such as piqa/acc. Unset, validation's."""
    baseline: Name | None = None
    """The run, or the swept values, from which the others' differences count. Unset, the first."""
    steps: Name | None = None
    """Draws only these steps, with every logged row, as in 4000:4200."""
    predict: Name | tuple[Name, Name] | None = None
    """What the scaling law is to predict: a run, or [parameters,tokens], as in [1.2B,24B]."""


class DataCommand(Section):
    step: PositiveInt
    """The update whose batch is shown, as metrics.jsonl counts it."""
    rows: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """Only these rows of the batch, counted from 0. Fewer rows take less time."""
    as_json: bool = Field(False, alias="json")
    """Print one JSON object, with the token ids too."""
    root_dir: Name | None = None
    """Where the sources are now, if not at the run's data.root_dir."""


class PrepareCommand(PreparationConfig):
    launcher: Annotated[LocalLauncher | SlurmLauncher, Field(discriminator="name")] = (
        LocalLauncher()
    )


def load_command(
    schema: type[Command], arguments: Sequence[str], base: dict[str, Any] | None = None
) -> Command:
    """Hydra's syntax for values, without its interpolations."""
    values = dict(base or {})
    for argument in arguments:
        key, _, text = argument.lstrip("+").partition("=")
        if key in _VERBATIM and key in schema.model_fields and "=" in argument:
            values[key] = text
            continue
        for override in map(parse, rewrite_value(schema, keeping_text(schema, argument))):
            *parents, last = path = override.key_or_group.split(".")
            if not override.is_delete():
                values = merged_at(values, path, override.value())
            elif isinstance(section := look_up(values, parents), dict):
                others = {name: value for name, value in section.items() if name != last}
                values = replaced_at(values, parents, others)
    command = validate(schema, with_names_restored(values))
    if isinstance(command, ModelCommand):
        load_plugins(command.plugins)
    return command


def _as_in_training(arguments: Sequence[str], section: str) -> list[str]:
    """The layout may be spelt as in apps.train."""
    return [
        re.sub(r"^\+*distributed\.(?=[te]p_size=|fsdp_type=)", section, each) for each in arguments
    ]


def load_generate_command(arguments: Sequence[str]) -> GenerateCommand:
    command = load_command(GenerateCommand, _as_in_training(arguments, ""))
    if not command.chat and (command.system is not None or command.history_turns is not None):
        raise UserError("system and history_turns belong to a chat. Add chat=true.")

    if command.chat and command.patches_out:
        raise UserError("patches_out draws one prompt and its continuation. Leave out chat=true.")

    if command.out and not command.prompts_file:
        raise UserError("out is for the completions of a prompts_file. Give one, or leave out out.")
    for key in ("prompt", "patches_out", "show_canvas", "history_turns"):
        if command.prompts_file and key in command.changed_keys():
            raise UserError(f"{key} is for one text or one chat. Leave it or prompts_file out.")

    def unescaped(token: int | str) -> int | str:
        return token if isinstance(token, int) else token.replace(r"\n", "\n").replace(r"\t", "\t")

    lists = {key: list(map(unescaped, getattr(command, key))) for key in ("stop", "end_tokens")}
    return command.model_copy(update=lists)


def load_plan_command(arguments: Sequence[str]) -> tuple[RunConfig, PlanConfig]:

    def is_the_planners(key: str) -> bool:
        is_like_one = difflib.get_close_matches(key, list(all_keys(PlanConfig)), cutoff=0.8)
        return bool(is_like_one) and key not in all_keys(RunConfig)

    own = [each for each in arguments if is_the_planners(*given_values([each]))]
    settings = load_command(PlanConfig, own)
    overrides = [each for each in arguments if each not in own]
    values = compose(rewrite_for_run(overrides))
    # An experiment with a preset of its pretrained model is planned without the network.
    is_preset = isinstance(values.get("model"), dict) and values["model"].get("family")
    preset = _PRESETS.get(str(values.get("init_from")))
    given = given_values(overrides)
    if (is_preset or preset) and not given.keys() & {"init_from", "branch_from"}:
        overrides.append("init_from=null")
        if preset and "model" not in given:
            overrides.append(f"model={preset}")
    return load_config(overrides), settings


def load_prepare_command(arguments: Sequence[str]) -> PrepareCommand:
    choices = [each for each in arguments if re.match(r"\+*launcher=[^{]", each)]
    base = {"launcher": compose(rewrite(choices, experiment=None))["launcher"]}
    command = load_command(
        PrepareCommand, [each for each in arguments if each not in choices], base
    )
    if command.launcher.max_restarts:
        raise UserError("launcher.max_restarts is for training. Run apps.prepare again to go on.")
    if command.launcher.name == "local" and command.launcher.nodes > 1:
        raise UserError("The local launcher has one node. For more, use launcher=slurm.")
    return command


def load_eval_command(arguments: Sequence[str]) -> EvalCommand:
    """Starts from the experiment or groups that are named, or else from the checkpoint's run."""

    def is_choice(argument: str) -> bool:
        key, _, value = argument.lstrip("+").partition("=")
        return key in LAYERS or (key in ("eval", "data") and not value.startswith("{"))

    choices = [argument for argument in arguments if is_choice(argument)]
    others = _as_in_training([each for each in arguments if not is_choice(each)], "eval.generator.")
    given = given_values(others)
    if text_given(given, "checkpoints") == "all" and "model_path" in given:
        others.insert(0, f"dump_dir={given['model_path']}")
    asked = load_command(EvalCommand, others)
    manifest = locate(asked.model_path).manifest
    run = manifest.config if manifest else {"eval": {}, "data": {}}
    # How the run held its model, and what it took of its own tasks, says nothing of this job.
    left_out = {
        "enabled",
        "generator",
        *(["harness", "prompts"] if asked.eval.harness.tasks else []),
    }
    run = run | {"eval": {key: value for key, value in run["eval"].items() if key not in left_out}}
    if "harness" in run["eval"]:  # Only the caller can consent to running code, not a checkpoint.
        run["eval"]["harness"] = run["eval"]["harness"] | {"confirm_run_unsafe_code": False}
    if named := given_values(choices).keys():
        composed = compose(rewrite(choices, experiment=None))
        run |= {key: composed[key] for key in ("eval", "data") if named & {key, *LAYERS}}
    data = {key: run["data"][key] for key in SourcesConfig.model_fields if key in run["data"]}
    return load_command(EvalCommand, others, {"eval": run["eval"], "data": data})
