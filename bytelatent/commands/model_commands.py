"""What apps.eval, apps.generate and apps.export do. torch is imported as late as can be."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from bytelatent.commands import typed_input
from bytelatent.commands.score_folder import ScoreFolder
from bytelatent.config.commands import EvalCommand, ExportCommand, GenerateCommand
from bytelatent.config.keys import validate
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.data.sources import Source
from bytelatent.evaluation.chat_prompts import check_has_template
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.task_files import task_folders
from bytelatent.generation.config import GeneratorConfig, Sampling
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.locate import locate
from bytelatent.reporting.logs import logging_to_console
from bytelatent.reporting.run import print_results
from bytelatent.reporting.streams import show_stream
from bytelatent.run.blt.pictures import picture_path, save_picture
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
    """A checkpoint is validated as its run was, and any other model on plain text."""
    from bytelatent.evaluation.validation import TextValidation
    from bytelatent.run.feature import features_of

    if stored.manifest is None:
        return list(map(TextValidation, sources))
    run = validate(RunConfig, stored.manifest.config)
    return [
        validation
        for feature in features_of(run)
        for source in sources
        for validation in feature.validations_of_stored(stored, run, source, config)
    ]


def generate(command: GenerateCommand) -> None:
    """Only the model's text goes to standard output."""
    console = Console(highlight=False, stderr=True)
    with logging_to_console(console, is_main_process()):
        stored = locate(command.model_path, command.data.tokenizer)
        _ = stored.tokenizer  # a missing one fails before the weights are fetched
        if command.show_canvas and stored.model.network.gives_likelihoods:
            raise UserError("show_canvas is for block-diffusion models. Leave it out.")
        picture = picture_path(command.patches_out) if command.patches_out else None
        if command.prompt is None:
            typed_input.read_input_as_text()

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
            return typed_input.check_input(text, stored.tokenizer.name == "bytes")

        show = partial(show_stream, drafts=console if command.show_canvas else None)
        if not command.chat:
            if (prompt := command.prompt) is None:
                prompt = typed(sys.stdin.read, "Type the prompt, and end it with Ctrl-D.\n")
            if picture:
                model.patches("")  # fails now if it is to fail
            text = show(partial(model.stream, prompt, **sampling), opening=prompt)
            if picture and (found := model.patches(prompt + text)) and world.is_main:
                save_picture(found, picture)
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
