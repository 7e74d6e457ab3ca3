"""One checkpoint's evaluation, the same inside the trainer and as a job of its own."""

import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from filelock import FileLock

from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.rows import AVERAGE_PREFIX, IDENTITY
from bytelatent.evaluation.validation import Validation
from bytelatent.generation.config import Sampling
from bytelatent.generation.text_model import TextModel
from bytelatent.parallel.world import World
from bytelatent.pretrained.loading import lay_out, load_text_model, working_apart
from bytelatent.pretrained.locate import from_checkpoint, running_average_of
from bytelatent.system.files import Row
from bytelatent.system.run_folder import RunFolder

_SAMPLING = Sampling(max_new_tokens=96, temperature=0.7, top_p=0.9)
_BY_ITS_OWN_RULES = Sampling(max_new_tokens=96)

# Adds rows to a table.
AddRows = Callable[[Path, list[Row]], None]


@dataclass(frozen=True)
class Evaluation:
    config: EvalConfig
    folder: RunFolder
    held_out: list[Validation]
    task_prefix: str = ""

    def of_the_average(self) -> "Evaluation":
        """Its rows stand beside those of the weights themselves. It draws no samples."""
        config = self.config.model_copy(update={"prompts": []})
        return replace(self, config=config, task_prefix=AVERAGE_PREFIX)

    @property
    def has_work(self) -> bool:
        config = self.config
        return config.enabled and bool(self.held_out or config.harness.tasks or config.prompts)

    def settle_as_job(self, step: int) -> None:
        """The trainer may have ended by now, so this writes into its log itself."""
        world, lines = World.join(self.config.timeout_minutes), list[str]()
        print(f"Rank {world.rank} of {world.size}, GPUs: {os.environ.get('CUDA_VISIBLE_DEVICES')}")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with _noting_warnings(lines, f"WARNING eval of step {step}: "):
                self.settle(step, world)
        except (Exception, KeyboardInterrupt) as error:
            lines.append(f"eval of step {step} failed: {str(error) or 'its job was stopped'}")
            raise
        finally:
            if world.is_main:
                self.folder.append_to_log([*self.folder.describe_evaluation(step), *lines])

    def settle(self, step: int, world: World) -> None:
        """Evaluates a checkpoint of the run, if that is still owed, and lets it be pruned."""
        checkpoint = CheckpointStore(self.folder.checkpoints)[step]
        # A job that outlived its trainer may be at work on this step.
        with FileLock(self.folder.logs / f".eval-{step}.lock") if world.is_main else nullcontext():
            if not world.gather(checkpoint.evaluation_mark.exists())[0]:
                return
            with world.together():
                stored = from_checkpoint(checkpoint)
            world = lay_out(stored, self.config.generator, world)
            self.run(load_text_model(stored, self.config.generator, world), step, world)
            if checkpoint.manifest.has_running_average:
                average = load_text_model(running_average_of(stored), self.config.generator, world)
                self.of_the_average().run(average, step, world)
            if world.is_main:
                checkpoint.evaluation_mark.unlink()

    def run(self, model: TextModel, step: int, world: World, add: AddRows | None = None) -> None:
        """Records each part as it ends, so that a task that fails does not cost the others.

        On rank 0, `add` takes the place of writing the rows straight into the folder.
        """
        add_rows = add or partial(self.folder.record, identity=IDENTITY)

        def record(table: Path, rows: list[Row]) -> None:
            if table == self.folder.evals:
                rows = [row | {"task": self.task_prefix + row["task"]} for row in rows]
            with world.together():
                if world.is_main:
                    add_rows(table, [{"step": step, **row} for row in rows])

        limit = self.config.validation.max_steps if self.config.validation else None
        for validate in self.held_out:
            task, figures = f"validation/{validate.source.name}", validate(model, limit, world)
            rows = [{"task": task, "metric": name, "value": v} for name, v in figures.items()]
            record(self.folder.evals, rows)
        if self.config.prompts:
            prompts = self.config.prompts if world.data_rank == 0 else []
            has_own_rules = not model.decoder.config.network.gives_likelihoods
            sampling = _BY_ITS_OWN_RULES if has_own_rules else _SAMPLING
            with working_apart(model.decoder, world):
                texts = model.generate(prompts, sampling, seeds=range(len(prompts)))
            samples = [{"prompt": p, "text": text} for p, text in zip(prompts, texts, strict=True)]
            record(self.folder.samples, samples)
        if self.config.harness.tasks:
            from bytelatent.evaluation.harness import run_harness  # seconds to import

            for rows in run_harness(model, self.config, world):
                record(self.folder.evals, rows)


@contextmanager
def _noting_warnings(lines: list[str], opening: str) -> Iterator[None]:
    """A job's warnings belong beside its scores in the run's log, as well as in its own output."""

    class Notes(logging.StreamHandler):  # type: ignore[type-arg]
        def emit(self, record: logging.LogRecord) -> None:
            lines.append(opening + record.getMessage())
            super().emit(record)

    library, notes = logging.getLogger("bytelatent"), Notes()
    notes.setLevel(logging.WARNING)
    library.addHandler(notes)
    try:
        yield
    finally:
        library.removeHandler(notes)
