"""Sampling in a job of its own, which gets weights and prompts through the run folder."""

import logging
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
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
from bytelatent.posttrain.sampling import Completer, Completion, Order, Promise, Sampler
from bytelatent.system import locks, signals
from bytelatent.system.display import last_lines
from bytelatent.system.files import read_json, write_json
from bytelatent.train.callbacks.evaluations import Job

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.01
_SECONDS_BETWEEN_QUESTIONS = 5
_ATTEMPTS = 2  # a job may reach its time limit in the middle of a round


@dataclass(frozen=True)
class Request:
    """A folder with weights, the orders that they are to complete, and later the completions."""

    path: Path

    @property
    def orders(self) -> Path:
        """It is written last, so a request that has it is whole."""
        return self.path / "orders.json"

    @property
    def completions(self) -> Path:
        return self.path / "completions.json"

    def weight(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def read_weight(self, name: str, region: Region) -> Tensor:
        with safe_open(self.weight(name), "pt") as file:
            return file.get_slice(name)[region]


@dataclass(frozen=True)
class Desk:
    """The folder through which the two jobs talk."""

    path: Path

    @property
    def presence(self) -> Path:
        """The trainer holds a lock on it, so the other job learns of any end of the trainer's."""
        return self.path / "trainer.lock"

    def request(self, number: int) -> Request:
        return Request(self.path / str(number))

    def is_deserted(self) -> bool:
        return not locks.is_held(self.presence)


def serve(
    desk: Desk,
    first_request: int,
    build: Callable[[World], tuple[TextModel, World]],
    sampling: Sampling,
    completer: Completer,
) -> None:
    """The other job. It answers the requests in their order."""
    model, world = build(World.join())

    def news(request: Request) -> str | None:
        if not world.is_main:
            return None
        if desk.is_deserted():
            return "end"
        return "orders" if request.orders.exists() else None

    for request in map(desk.request, count(first_request)):
        while (word := world.gather(news(request))[0]) is None:
            time.sleep(_PAUSE_SECONDS)
        if word == "end":
            return
        try:
            fill(model.decoder.state_dict(), request.read_weight)
            orders = [Order(*each) for each in read_json(request.orders)]
            completions = completer(model, world, sampling, orders)
            if world.is_main and not desk.is_deserted():
                write_json(request.completions, completions)
        except (OSError, UserError):
            # A run may end, and take the desk away, while a rollout is under way.
            if not desk.is_deserted():
                raise


@dataclass
class _RemotePromise:
    fetch: Callable[[bool], list[Any] | None]
    """For rank 0. Its argument says whether a signal ends the wait."""
    world: World
    completions: list[Completion] | None = None

    def result(self) -> list[Completion]:
        completions = self._collect(yields_to_signals=False)
        assert completions is not None
        return completions

    def result_for_checkpoint(self) -> list[Completion] | None:
        try:
            return self._collect(yields_to_signals=True)
        except UserError as error:
            logger.warning("The checkpoint lacks a rollout that was under way. %s", error)
            return None

    def _collect(self, yields_to_signals: bool) -> list[Completion] | None:
        if self.completions is None:
            with self.world.together():
                answers = self.fetch(yields_to_signals) if self.world.is_main else None
            if (answers := self.world.gather(answers)[0]) is not None:
                self.completions = [Completion(*each) for each in answers]
        return self.completions


class RemoteSampler(Sampler):
    """Rank 0 submits the job when it is first needed, and ends it with the run."""

    def __init__(
        self,
        folder: Path,
        submit: Callable[[Callable[[], None]], Job],
        serve_at: Callable[[Desk, int], None],
        weights: Callable[[], Iterator[tuple[str, Tensor]]],
        world: World,
    ) -> None:
        self._folder, self._submit, self._serve_at = folder, submit, serve_at
        self._weights, self._world = weights, world
        self._held = ExitStack()
        self._desk: Desk | None = None
        self._job: Job | None = None
        self._requests = 0

    def __call__(self, orders: Sequence[Order]) -> list[Completion]:
        return self.start(orders).result()

    def start(self, orders: Sequence[Order]) -> Promise:
        number = self._requests
        with self._world.together():
            desk = (self._desk or self._open()) if self._world.is_main else None
        if desk:
            desk.request(number).path.mkdir(exist_ok=True)
        for name, weight in self._weights():
            if desk:
                save_file({name: weight.cpu()}, desk.request(number).weight(name))
        with self._world.together():
            if desk:
                write_json(desk.request(number).orders, orders)
                self._running_job(desk, number)
        self._requests += 1
        return _RemotePromise(partial(self._fetch, number), self._world)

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

    def _running_job(self, desk: Desk, number: int) -> Job:
        """A new one begins with that request, or with an earlier one that is still open."""
        if self._job is None:
            requests = (desk.request(int(each.name)) for each in desk.path.glob("[0-9]*"))
            still_open = [int(each.path.name) for each in requests if not each.completions.exists()]
            self._job = self._submit(partial(self._serve_at, desk, min([number, *still_open])))
            logger.info("Sampling in job %s (log: %s)", self._job.id, self._job.log)
        return self._job

    def _fetch(self, number: int, yields_to_signals: bool) -> list[Any] | None:
        if (desk := self._desk) is None:  # The sampler has been closed.
            return None
        request, failures = desk.request(number), 0
        next_question = time.monotonic() + _SECONDS_BETWEEN_QUESTIONS
        while not request.completions.exists():
            if yields_to_signals and signals.received:
                return None
            job = self._running_job(desk, number)
            time.sleep(_PAUSE_SECONDS)
            if time.monotonic() < next_question:
                continue
            next_question = time.monotonic() + _SECONDS_BETWEEN_QUESTIONS
            if job.is_done():
                self._job = None
                failures += 1
            if failures == _ATTEMPTS:
                raise UserError(
                    f"The job that samples has failed. Its log is {job.log}\n{last_lines(job.log)}"
                )
        answers: list[Any] = read_json(request.completions)
        shutil.rmtree(request.path, ignore_errors=True)
        return answers
