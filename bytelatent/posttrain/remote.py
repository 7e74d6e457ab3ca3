"""Sampling in a job of its own, which gets weights and prompts through the run folder."""

import logging
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.shards import Region, fill
from bytelatent.generation.config import Sampling
from bytelatent.generation.text_model import TextModel
from bytelatent.parallel.world import World
from bytelatent.posttrain.sampling import Completion, Order, complete
from bytelatent.system import locks
from bytelatent.system.display import last_lines
from bytelatent.system.files import read_json, write_json
from bytelatent.train.callbacks.evaluations import Job

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.01
_SECONDS_BETWEEN_QUESTIONS = 5
_ATTEMPTS = 2  # a job may reach its time limit in the middle of a round


@dataclass(frozen=True)
class Desk:
    """The files through which the two jobs talk."""

    path: Path

    @property
    def orders(self) -> Path:
        return self.path / "orders.json"

    @property
    def completions(self) -> Path:
        return self.path / "completions.json"

    @property
    def presence(self) -> Path:
        """The trainer holds a lock on it, so the other job learns of any end of the trainer's."""
        return self.path / "trainer.lock"

    def weight(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def read_weight(self, name: str, region: Region) -> Tensor:
        with safe_open(self.weight(name), "pt") as file:
            return file.get_slice(name)[region]

    def is_deserted(self) -> bool:
        return not locks.is_held(self.presence)


def serve(
    desk: Desk, build: Callable[[World], tuple[TextModel, World]], sampling: Sampling
) -> None:
    """The other job."""
    model, world = build(World.join())

    def news() -> str | None:
        if not world.is_main or (desk.orders.exists() and not desk.completions.exists()):
            return "orders"
        return "end" if desk.is_deserted() else None

    while (word := world.gather(news())[0]) != "end":
        if word is None:
            time.sleep(_PAUSE_SECONDS)
            continue
        fill(model.decoder.state_dict(), desk.read_weight)
        completions = complete(model, world, sampling, read_json(desk.orders))
        if world.is_main:
            write_json(desk.completions, completions)


class RemoteSampler:
    """Rank 0 submits the job when it is first needed, and ends it with the run."""

    def __init__(
        self,
        folder: Path,
        submit: Callable[[Callable[[], None]], Job],
        serve_at: Callable[[Desk], None],
        weights: Callable[[], Iterator[tuple[str, Tensor]]],
        world: World,
    ) -> None:
        self._folder, self._submit, self._serve_at = folder, submit, serve_at
        self._weights, self._world = weights, world
        self._held = ExitStack()
        self._desk: Desk | None = None
        self._job: Job | None = None

    def __call__(self, orders: Sequence[Order]) -> list[Completion]:
        desk = (self._desk or self._open()) if self._world.is_main else None
        for name, weight in self._weights():
            if desk:
                save_file({name: weight.cpu()}, desk.weight(name))
        with self._world.together():
            answers = self._ask(desk, orders) if desk else []
        return [Completion(*each) for each in self._world.gather(answers)[0]]

    def close(self) -> None:
        self._held.close()  # at which a job that is running ends by itself
        deadline = time.monotonic() + _SECONDS_BETWEEN_QUESTIONS
        while self._job and not self._job.is_done():
            if time.monotonic() > deadline:
                self._job.cancel()
                break
            time.sleep(0.25)
        self._desk = self._job = None

    def _open(self) -> Desk:
        shutil.rmtree(self._folder, ignore_errors=True)  # what a killed run left
        self._desk = desk = Desk(self._folder / uuid.uuid4().hex)
        desk.path.mkdir(parents=True)
        self._held.callback(shutil.rmtree, self._folder, ignore_errors=True)
        if (presence := locks.hold(desk.presence)) is None:
            raise UserError(
                f"The file system of {self._folder} has no locks, by which the job that samples "
                "would learn that training has ended. Choose another dump_dir, or set "
                "objective.rollout.gpus=null."
            )
        self._held.enter_context(presence)
        return desk

    def _ask(self, desk: Desk, orders: Sequence[Order]) -> list[Any]:
        write_json(desk.orders, orders)
        for _ in range(_ATTEMPTS):
            if self._job is None:
                self._job = self._submit(partial(self._serve_at, desk))
                logger.info("Sampling in job %s (log: %s)", self._job.id, self._job.log)
            if self._is_answered(desk, job := self._job):
                answers = read_json(desk.completions)
                desk.orders.unlink()
                desk.completions.unlink()
                return answers
            self._job = None
        raise UserError(
            f"The job that samples has failed. Its log is {job.log}\n{last_lines(job.log)}"
        )

    def _is_answered(self, desk: Desk, job: Job) -> bool:
        next_question = time.monotonic() + _SECONDS_BETWEEN_QUESTIONS
        while not desk.completions.exists():
            time.sleep(_PAUSE_SECONDS)
            if time.monotonic() > next_question:
                if job.is_done():
                    return False
                next_question = time.monotonic() + _SECONDS_BETWEEN_QUESTIONS
        return True
