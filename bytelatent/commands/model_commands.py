"""What apps.eval, apps.generate and apps.export do. torch is imported as late as can be."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from bytelatent.checkpoint.store import Manifest
from bytelatent.commands import generate_files
from bytelatent.commands.score_folder import ScoreFolder
from bytelatent.config.commands import EvalCommand, ExportCommand, GenerateCommand
from bytelatent.config.init_from import adapters_tokenizer
from bytelatent.config.keys import validate
from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import OBJECTIVES
from bytelatent.core.errors import UserError
from bytelatent.data.corpus import Corpus
from bytelatent.data.formats.reading import format_of, read_records
from bytelatent.data.sources import Source
from bytelatent.evaluation.chat_prompts import check_has_template
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.task_files import task_folders
from bytelatent.generation.config import GeneratorConfig, Sampling
from bytelatent.objectives.config import RewardConfig
from bytelatent.posttrain.preview import print_preview
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.locate import locate
from bytelatent.reporting.logs import logging_to_console
from bytelatent.reporting.run import print_results
from bytelatent.reporting.streams import show_stream
from bytelatent.run.posttrain.resolving import recipe_of
from bytelatent.run.publishing import publish, write_report
from bytelatent.system.ranks import is_main_process
from bytelatent.system.run_folder import RunFolder

if TYPE_CHECKING:
    from bytelatent.evaluation.validation import Validation

logger = logging.getLogger(__name__)

_MINUTES_FOR_TYPING = 24 * 60


def evaluate(command: EvalCommand) -> None:
    console, config = Console(highlight=False), command.eval
    with logging_to_console(console, is_main_process()):
        stored = locate(command.model_path, command.data.tokenizer)
        folder = RunFolder.at(command.dump_dir)
        folder.check_same_kind_of_gpu()
        task_folders(config)
        if config.harness.tasks and config.harness.apply_chat_template:
            check_has_template(stored.tokenizer)
        held_out = _held_out(command, stored) if config.validation else []

        from bytelatent.evaluation.job import Evaluation
        from bytelatent.parallel.world import World
        from bytelatent.pretrained.loading import lay_out, load_text_model

        evaluation = Evaluation(config, folder, _validations(held_out, stored, config))
        if not evaluation.has_work:
            raise UserError(
                "There is nothing to evaluate. Give tasks ('eval.harness.tasks=[piqa]' or "
                "eval=commonsense), or data.sources that have validation files."
            )
        world = World.join(config.timeout_minutes)
        config.generator.check_layout(stored.model, world.size, "eval.generator.")
        world = lay_out(stored, config.generator, world)
        step = stored.manifest.step if stored.manifest else 0
        with world.together():
            scores = ScoreFolder(folder, stored) if world.is_main else None
        model = load_text_model(stored, config.generator, world)
        if config.harness.limit:
            logger.info("Scoring the first %d documents of each task.", config.harness.limit)
        try:
            evaluation.run(model, step, world, scores.add if scores else None)
        finally:
            if scores and scores.has_added:
                print_results(folder, console, step)
                if scores.is_a_run:
                    publish(folder)
                else:  # A config.yaml here is a user's own, and names no trackers of ours.
                    write_report(folder.path)


def _held_out(command: EvalCommand, stored: Pretrained) -> list[Source]:
    """The run's own data may be on another machine. Data that the user names must be here."""
    data, held_out = command.data, []
    run_data = stored.manifest.config["data"] if stored.manifest else {}
    is_the_runs = (data.root_dir, data.sources) == (
        run_data.get("root_dir"),
        run_data.get("sources"),
    )
    for name in sorted(name for name, weight in data.sources.items() if weight):
        try:
            if not (source := Source.find(name, data)).has_validation:
                raise UserError(
                    f"The source {name} has no *.val.* file. Add one, or set data.split."
                )
            held_out.append(source)
        except UserError as error:
            if not is_the_runs:
                raise
            logger.warning("No validation loss: %s", str(error).partition(". ")[0])
    return held_out


def _validations(
    sources: list[Source], stored: Pretrained, config: EvalConfig
) -> list["Validation"]:
    """A checkpoint of post-training is validated by its own objective, except on plain text."""
    from bytelatent.evaluation.validation import TextValidation
    from bytelatent.posttrain.validation import ExampleValidation

    if stored.manifest is None:
        return list(map(TextValidation, sources))
    run = validate(RunConfig, stored.manifest.config)
    recipe, found = recipe_of(run, stored.tokenizer), list[Any]()
    for source in sources:
        if run.objective.reads == "text" or _holds_text(source):
            found.append(TextValidation(source))
        elif isinstance(reward := getattr(run.objective, "reward", None), RewardConfig) and (
            reward.function or not (reward.verifies or reward.model)
        ):
            logger.warning("No held-out reward: code that a checkpoint names is never run.")
        elif run.objective.name not in OBJECTIVES:
            logger.warning(
                "No validation loss: the objective %s is not registered. Add its file to plugins. "
                "The run folder has copies in plugins/.",
                run.objective.name,
            )
        elif (
            run.objective.reads != "prompts"
            and stored.manifest.reference
            and (cause := _lack_of_reference(stored.manifest))
        ):
            logger.warning("No validation loss: %s", cause)
        else:
            found.append(ExampleValidation(source, recipe, stored.manifest, config.generator))
    return found


def _lack_of_reference(manifest: Manifest) -> str | None:
    from bytelatent.pretrained.references import reference_of

    try:
        reference_of(manifest)
    except UserError as error:
        return str(error)
    return None


def _holds_text(source: Source) -> bool:
    path, names = (source.validation or source.training)[0], source.config.text_fields
    if format_of(path.name) == "megatron":
        return True
    first = next(read_records(path, source.config), None)
    return (
        first is not None and isinstance(first.fields, dict) and bool(first.fields.keys() & names)
    )


def preview(config: RunConfig, count: int) -> None:
    console = Console(highlight=False)
    with logging_to_console(console):
        if config.objective.reads == "text":
            raise UserError("--preview shows post-training's examples. Add objective=sft, say.")
        corpus = Corpus.find(config.data, adapters_tokenizer(config), chats=True)
        recipe = recipe_of(config, corpus.tokenizer)
        print_preview(recipe, recipe.plan(corpus.sources), count, console)


def generate(command: GenerateCommand) -> None:
    """Only the model's text goes to standard output."""
    console = Console(highlight=False, stderr=True)
    with logging_to_console(console, is_main_process()):
        stored = locate(command.model_path, command.data.tokenizer)
        _ = stored.tokenizer  # a missing one fails before the weights are fetched
        if command.show_canvas and not stored.model.diffusion:
            raise UserError("show_canvas is for block-diffusion models. Leave it out.")
        picture = generate_files.picture_path(command.patches_out) if command.patches_out else None
        if command.prompt is None:
            generate_files.read_input_as_text()

        from bytelatent.api.language_model import LanguageModel
        from bytelatent.parallel.world import World

        world = World.join(_MINUTES_FOR_TYPING)
        model = LanguageModel(stored, GeneratorConfig.among(command), world)
        sampling = command.model_dump(include={"seed", *Sampling.model_fields})

        def typed(read: Callable[[], str], invitation: str) -> str:
            """Rank 0 reads for all."""
            if world.is_main and sys.stdin.isatty():
                console.print(invitation, end="", style="bold")
            text = world.gather(read() if world.is_main else "")[0]
            return generate_files.check_input(text, stored.tokenizer.name == "bytes")

        show = partial(show_stream, drafts=console if command.show_canvas else None)
        if not command.chat:
            if (prompt := command.prompt) is None:
                prompt = typed(sys.stdin.read, "Type the prompt, and end it with Ctrl-D.\n")
            if picture:
                model.patches("")  # fails now if it is to fail
            text = show(partial(model.stream, prompt, **sampling), opening=prompt)
            if picture and (found := model.patches(prompt + text)) and world.is_main:
                generate_files.save_picture(found, picture)
            return
        chat = model.chat(system=command.system, history_turns=command.history_turns, **sampling)
        lines = filter(str.strip, iter(lambda: typed(sys.stdin.readline, "> "), ""))
        texts = (line.rstrip("\r\n") for line in lines)
        for text in texts if command.prompt is None else [command.prompt]:
            show(partial(chat.stream, text))


def export(command: ExportCommand) -> None:
    with logging_to_console(Console(highlight=False)):
        stored = locate(command.model_path, command.data.tokenizer)
        out = Path(command.out).expanduser().absolute()

        from bytelatent.pretrained.export import export, export_adapters

        if command.merge:
            export(stored, out, command.dtype, command.shard_gb * 1e9, command.verify)
        else:
            for key in sorted(command.model_fields_set & {"shard_gb", "verify"}):
                logger.warning("With merge=false, %s does nothing.", key)
            export_adapters(stored, out, command.dtype)
        logger.info("Wrote %s", out)
