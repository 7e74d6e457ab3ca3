"""What apps.eval does. torch is imported as late as can be."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.console import Console

from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.commands.score_folder import ScoreFolder
from bytelatent.config.commands import EvalCommand
from bytelatent.config.keys import validate
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.data.sources import Source
from bytelatent.evaluation.chat_prompts import check_has_template
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.task_files import task_folders
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.locate import locate
from bytelatent.reporting.logs import logging_to_console
from bytelatent.reporting.run import print_results
from bytelatent.run.publishing import publish, write_report
from bytelatent.system.long_tables import rows_from
from bytelatent.system.ranks import is_main_process
from bytelatent.system.run_folder import RunFolder
from bytelatent.system.silence import breaking_silence

if TYPE_CHECKING:
    from bytelatent.evaluation.job import Evaluation
    from bytelatent.evaluation.validation import Validation

logger = logging.getLogger(__name__)


def evaluate(command: EvalCommand) -> None:
    console = Console(highlight=False)
    with logging_to_console(console, is_main_process()), breaking_silence("evaluating"):
        paths = _checkpoints_of(command) if command.checkpoints == "all" else [command.model_path]
        for path in paths:
            _evaluate(command, locate(path, command.data.tokenizer, command.weights), console)


def _checkpoints_of(command: EvalCommand) -> list[str]:
    store = CheckpointStore(RunFolder.at(command.model_path).checkpoints)
    if not (kept := [store[step] for step in store.steps()]):
        raise UserError(f"checkpoints=all needs a run folder, which {command.model_path} is not.")
    if command.weights == "average":  # The run may have begun to keep one only later.
        kept = [each for each in kept if each.manifest.has_running_average] or kept
    return [str(checkpoint.path) for checkpoint in kept]


def _evaluate(command: EvalCommand, stored: Pretrained, console: Console) -> None:
    config, folder = command.eval, RunFolder.at(command.dump_dir)
    folder.check_same_kind_of_gpu()
    task_folders(config)
    if config.harness.tasks and config.harness.apply_chat_template:
        check_has_template(stored.tokenizer)
    held_out = _held_out(command, stored) if config.validation else []

    from bytelatent.evaluation.job import Evaluation
    from bytelatent.parallel.world import World
    from bytelatent.pretrained.loading import lay_out, load_text_model

    evaluation = Evaluation(config, folder, _validations(held_out, stored, config))
    if command.weights == "average":
        evaluation = evaluation.of_the_average()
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
    if command.checkpoints == "all":
        evaluation = _still_to_do(evaluation, *world.gather(_done_at(folder, step))[0])
        if not evaluation.has_work:
            logger.info("Step %d has these scores already.", step)
            return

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


def _done_at(folder: RunFolder, step: int) -> tuple[set[str], set[str]]:
    """The tasks that have a score, and the prompts that have a sample."""
    tasks = {row["task"] for row in rows_from(folder.evals) if row["step"] == step}
    return tasks, {row["prompt"] for row in rows_from(folder.samples) if row["step"] == step}


def _still_to_do(evaluation: "Evaluation", done_tasks: set[str], sampled: set[str]) -> "Evaluation":
    config, prefix = evaluation.config, evaluation.task_prefix
    scored = {task.removeprefix(prefix) for task in done_tasks if task.startswith(prefix)}
    tasks = config.harness.tasks
    if tasks:
        from bytelatent.evaluation.tasks import TaskLoader  # It takes seconds to import.

        loader = TaskLoader(config)
        tasks = [spec for spec in tasks if not scored.issuperset(loader.names_in(spec))]
    harness = config.harness.model_copy(update={"tasks": tasks})
    prompts = [] if sampled.issuperset(config.prompts) else config.prompts
    held_out = [
        each for each in evaluation.held_out if f"validation/{each.source.name}" not in scored
    ]
    config = config.model_copy(update={"harness": harness, "prompts": prompts})
    return replace(evaluation, config=config, held_out=held_out)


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
                    f"The source {name} has no *.val.* file. Add one, or set data.split: "
                    "0,100 scores all of it."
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
