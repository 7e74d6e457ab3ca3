"""`bl.Trainer`."""

import errno
import logging
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self, cast

from rich.console import Console
from torch import nn

from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.config.layouts import changed
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError, explaining_file_errors
from bytelatent.core.protocols import Objective
from bytelatent.models.building import on_meta
from bytelatent.models.decoder import Decoder
from bytelatent.parallel.device import device_name, kernel_settings
from bytelatent.parallel.world import World
from bytelatent.reporting.environment import describe_environment
from bytelatent.reporting.logs import keeping_records, logging_to_console, logging_to_file
from bytelatent.reporting.run import Run
from bytelatent.run.assembly import build_loop, check_parts
from bytelatent.run.attention_choice import record_attention
from bytelatent.run.callbacks import build_callbacks
from bytelatent.run.earlier_runs import EARLIER_RUNS
from bytelatent.run.feature import features_of
from bytelatent.run.idle_settings import idle_settings
from bytelatent.run.own_callbacks import start_own_callbacks
from bytelatent.run.preflight import preflight
from bytelatent.run.publishing import write_report
from bytelatent.run.records import locking_folder, record_start
from bytelatent.system import signals
from bytelatent.system.compilers import missing_build_tool
from bytelatent.system.files import Row
from bytelatent.train.callbacks.checkpoints import find_damage
from bytelatent.train.loop import Callback

logger = logging.getLogger(__name__)

# Running a notebook's cell again makes a second trainer for one folder while the first is alive.
_LATEST: "weakref.WeakValueDictionary[Path, Trainer]" = weakref.WeakValueDictionary()


class Trainer:
    """Trains the run that a config describes, from its newest checkpoint if it has one.

    Under torchrun, every rank makes one and makes the same calls. `objective` replaces the
    config's, `reward` replaces its reward function, and `callbacks` run after the built-in ones.
    """

    def __init__(
        self,
        config: RunConfig,
        *,
        objective: Objective | None = None,
        reward: Callable[..., float] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._world = world = self._join(config)
        self._console, self._extra_callbacks = Console(highlight=False), callbacks
        if reward:
            config = changed(config, {"objective": config.objective.with_reward_function()})
        config = world.gather(config)[0]  # ${now:} resolves differently on each rank
        self._path = Path(config.dump_dir).expanduser().resolve()
        if earlier := _LATEST.get(self._path):
            earlier.close()
        with (
            explaining_file_errors(),
            logging_to_console(self._console, world.is_main),
            keeping_records() as self._records,
        ):
            with world.together():
                run = preflight(config, world.size, partial(find_damage, world))
            self._run = replace(run, reward=reward)
            with self._noting_failures(False):
                check_parts(self._run, world)
            for feature in features_of(config):
                self._run = feature.before_building(self._run, world)
            self.config = self._run.config
            self._world = world = world.laid_out(self._run.layout)
            EARLIER_RUNS.clear_up(world.device)
            with kernel_settings(config.distributed, world.device), self._noting_failures(False):
                self._loop = build_loop(self._run, world, objective)
            self._parameters = sum(
                p.numel() for p in on_meta(self._run.manifest.model).parameters()
            )
            self._announce(config)
        _LATEST[self._path] = self
        EARLIER_RUNS.add(self._loop.model, self._parameters)
        self._newest_saved = max([self._loop.step, *self._run.damaged])
        self._held = ExitStack()
        self._is_open = False
        weakref.finalize(self, self._held.close)

    @property
    def model(self) -> nn.Module:
        """The live model. On several ranks, its parameters are shards of this rank's stages."""
        return self._loop.model

    def step(self) -> Row:
        """Makes one update, and returns its row of metrics."""
        if self._loop.step >= self.config.steps:
            raise UserError(
                f"All {self.config.steps} steps are done. "
                "To train on, raise steps and set resume.accept_changes=true."
            )
        with self._working():
            with signals.postponing_interrupt():
                self._loop.update()
                row = dict(self._loop.metrics())
            if self._loop.is_over:
                self._finish()
                self._write_report()
        return row

    def fit(self) -> Run:
        """Trains to the last step or a planned stop, and waits for saves and local evaluations."""
        with signals.holding(signals.ALL):
            try:
                with self._working():
                    while not self._loop.is_over:
                        self._loop.update()
                    if self._share_signals():
                        logger.info("Saved and stopped after step %d.", self._loop.step)
                    else:
                        self._finish()
            finally:
                self.close()
                self._write_report()
        return Run(self.config.dump_dir)

    def close(self) -> None:
        """Finishes any save, ends the workers and frees the run folder. It saves nothing new."""
        if self._is_open:
            self._is_open = False
            self._held.close()
            steps = CheckpointStore(self._run.folder.checkpoints).steps()
            self._newest_saved = max((n for n in steps if n <= self._loop.step), default=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Trainer of {self.config.dump_dir} at step {self._loop.step}/{self.config.steps}>"

    def _join(self, config: RunConfig) -> World:
        return World.join(config.distributed.timeout_minutes)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Logging, and the switches that change results, hold only for the length of a call."""
        if _LATEST.get(self._path) is not self:
            raise UserError(f"A newer Trainer has taken over {self._path}. Use that one.")
        world, folder = self._world, self._run.folder
        with ExitStack() as call:
            call.enter_context(explaining_file_errors())
            call.enter_context(logging_to_console(self._console, world.is_main))
            call.enter_context(kernel_settings(self.config.distributed, world.device))
            was_open = self._is_open
            if not was_open:
                with self._noting_failures(False), keeping_records() as records:
                    self._take_folder()
                self._records += records
            call.enter_context(logging_to_file(folder.log_of(world.rank), self._records))
            call.enter_context(self._noting_failures(True))
            if not was_open:
                self._start_callbacks()
            yield

    @contextmanager
    def _noting_failures(self, mistakes_too: bool) -> Iterator[None]:
        """A run that is refused at its start leaves the folder as it was."""
        try:
            yield
        except Exception as error:
            if mistakes_too or not isinstance(error, UserError):
                cause = str(error) if isinstance(error, UserError) else traceback.format_exc()
                self._run.folder.note_failure(self._world.rank, cause)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise UserError(
                    f"The disk of {self._path} is full. Its checkpoints are intact: "
                    "make room, and run the command again."
                ) from error
            raise

    def _share_signals(self) -> bool:
        """A signal may have reached one rank alone. All then end as if it had reached them."""
        everyones = self._world.gather(list(signals.received))
        signals.received[:] = dict.fromkeys(number for each in everyones for number in each)
        return bool(signals.received)

    def _take_folder(self) -> None:
        world, loop = self._world, self._loop
        with ExitStack() as taken:
            with world.together():
                if world.is_main:
                    taken.enter_context(locking_folder(self._run, self._newest_saved))
                    facts = device_name(world.device), world.size, self._parameters
                    record_start(self._run, loop.step, describe_environment(*facts))
                    kernels = cast(Decoder, loop.model).attn_impls
                    record_attention(self.config, self._run.manifest.model, world, kernels)
            self._held.push(taken.pop_all())
        self._held.callback(loop.source.close)
        self._is_open = True

    def _start_callbacks(self) -> None:
        loop = self._loop
        loop.stop_requested = loop.is_stopping = False
        given = self._extra_callbacks
        loop.callbacks = list(build_callbacks(self._run, loop, self._console, given))
        for callback in loop.callbacks:
            self._held.callback(callback.close)
        start_own_callbacks(loop, self._run.resumes)
        for callback in loop.callbacks[len(loop.own_callbacks) :]:
            callback.on_start(loop)

    def _finish(self) -> None:
        for callback in self._loop.callbacks:
            callback.on_end(self._loop)
        if self._world.is_main:
            self._run.folder.planned_end.touch()
        if self._loop.step < self.config.steps:
            logger.info("Stopped after step %d. The same command goes on.", self._loop.step)
        self.close()

    def _write_report(self) -> None:
        if self._world.is_main and self._run.folder.environment.exists():
            write_report(self._path)

    def _announce(self, asked: RunConfig) -> None:
        config, loop = self.config, self._loop
        logger.info(
            "%s: %s parameters, %d x %s%d tokens a step, on %d x %s%s",
            self._run.folder.path,
            f"{self._parameters:,}",
            *(config.data.rows_per_update, "up to " * bool(self._run.plan), config.data.seq_len),
            *(self._world.size, device_name(self._world.device)),
            f", as {self._run.layout}" * (self._world.size > 1),
        )
        if plan := self._run.plan:
            logger.info(
                "%s examples make %s rows an epoch, and the run has %s steps.",
                *(f"{count:,}" for count in (plan.examples, len(plan), config.steps)),
            )
        if (pipeline := self._run.pipeline).ranks > 1:
            logger.info("Pipeline: %s", pipeline)
        if config.data.batch_size != asked.data.batch_size:
            logger.warning(
                "The global batch leaves each rank %d row(s), fewer than data.batch_size=%d.",
                *(config.data.batch_size, asked.data.batch_size),
            )
        for warning in idle_settings(config, self._world.device.type == "cuda"):
            logger.warning("%s", warning)
        if loop.step == config.steps:
            logger.info("This run has finished. For another, give it a new name.")
        elif self._run.is_branching:
            logger.info("Branching from %s after step %d.", config.branch_from, loop.step)
        elif loop.step:
            logger.info("Resuming after step %d.", loop.step)
        if config.distributed.compile and loop.step < config.steps and not missing_build_tool():
            logger.info(
                "The first step compiles the model, which can take minutes. "
                "distributed.compile=false skips that."
            )
        for step, cause in self._run.damaged.items():
            logger.error(
                "The checkpoint of step %d is damaged (%s). It is set aside as "
                "checkpoints/damaged-*, and the run falls back to step %d.",
                *(step, cause, loop.step),
            )
        for change in self._run.changes:
            level = logging.INFO if self._run.is_branching else logging.WARNING
            logger.log(level, "Going on with a change:%s", change)


class StoppedBeforeStart(UserError):
    """By a signal or `stop.after_minutes`, with all work saved."""
