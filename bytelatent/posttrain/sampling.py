"""Completions of prompts, from the policy's newest weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bytelatent.core.shards import fill, whole
from bytelatent.generation.config import Sampling
from bytelatent.generation.continuation import Continuation
from bytelatent.generation.text_model import TextModel
from bytelatent.models.building import parameter_shapes
from bytelatent.models.decoder import Decoder
from bytelatent.models.layers import Linear
from bytelatent.models.lora import nf4
from bytelatent.models.lora.adapters import Adapter
from bytelatent.parallel.mesh import Mesh
from bytelatent.parallel.world import World
from bytelatent.pretrained.loading import working_apart

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Order(NamedTuple):
    """Of one completion. It travels to a sampling job as JSON."""

    tokens: list[int]
    seed: int
    task: Mapping[str, Any] | None = None
    """For an environment: the `prompt`, the `record` and its `place`."""


class Completion(NamedTuple):
    """It travels, and is saved, as JSON."""

    tokens: list[int]
    """With the token that ended it, and with an environment's results."""
    text: str
    """What the model itself wrote."""
    has_ended: bool
    log_probs: list[float] | None = None
    """The sampler's, of each sampled token, if they were asked for."""
    is_sampled: list[bool] | None = None
    """For each token, where there is an environment."""
    episode: Mapping[str, Any] | None = None
    """What happened there: `turns`, `own_turns`, `tool_errors`, `reward` and `reward_failure`."""


# A model, its ranks, how it samples and the orders -> all completions, on every rank.
Completer = Callable[[TextModel, World, Sampling, Sequence[Order]], list[Completion]]


class Promise(Protocol):
    """Of completions that may still be under way. The two results are collective."""

    @property
    def completions(self) -> list[Completion] | None:
        """Those that have been collected already."""

    def result(self) -> list[Completion]: ...

    def result_for_checkpoint(self) -> list[Completion] | None:
        """None rather than an error, or a wait that would outlast a signal to stop."""


@dataclass(frozen=True)
class Fulfilled:
    completions: list[Completion]

    def result(self) -> list[Completion]:
        return self.completions

    def result_for_checkpoint(self) -> list[Completion]:
        return self.completions


class Sampler(Protocol):
    def __call__(self, orders: Sequence[Order]) -> list[Completion]:
        """Collective. From the policy's present weights; every rank gets all completions."""

    def start(self, orders: Sequence[Order]) -> Promise:
        """The same, but a sampler with ranks of its own lets training go on meanwhile."""
        return Fulfilled(self(orders))

    def close(self) -> None: ...


def shared_out(
    items: Sequence[Item],
    work: Callable[[Sequence[Item]], list[Answer]],
    model: Decoder,
    world: World,
) -> list[Answer]:
    """Each data rank of `world` does a share, and all get every answer."""
    with working_apart(model, world):
        mine = work(items[world.data_rank :: world.layout.data])
    shares = world.gather_over_data(mine)
    return [shares[n % len(shares)][n // len(shares)] for n in range(len(items))]


def complete(
    model: TextModel,
    world: World,
    sampling: Sampling,
    orders: Sequence[Order],
    with_log_probs: bool = False,
) -> list[Completion]:
    """Each in a single turn."""

    def sample(mine: Sequence[Order]) -> list[Completion]:
        prompts = [order.tokens for order in mine]
        seeds = [order.seed for order in mine]
        rows = model.go_on(prompts, sampling, seeds, with_log_probs=with_log_probs)
        return [completion_of(row, with_log_probs) for row in rows]

    return shared_out(orders, sample, model.decoder, world)


def completion_of(row: Continuation, with_log_probs: bool) -> Completion:
    """A stop string stays in the text, as its tokens do."""
    tokens = row.tokens if row.end_token is None else [*row.tokens, row.end_token]
    log_probs = list(row.log_probs) if with_log_probs else None
    return Completion(list(tokens), replace(row, stop=()).text(), row.has_ended, log_probs)


@dataclass(frozen=True)
class Replica(Sampler):
    """A copy of the policy on the training ranks, in a layout for generating."""

    model: TextModel
    world: World
    sampling: Sampling
    weights: Callable[[], Iterator[tuple[str, Tensor]]]
    completer: Completer = complete

    def __call__(self, orders: Sequence[Order]) -> list[Completion]:
        state = self.model.decoder.state_dict()
        for name, weight in self.weights():
            fill({name: state[name]}, lambda _, region, weight=weight: weight[region])  # type: ignore[misc]
        return self.completer(self.model, self.world, self.sampling, orders)

    def close(self) -> None:
        """It holds nothing open."""


@torch.no_grad()
def live_weights(model: Decoder, world: World) -> Iterator[tuple[str, Tensor]]:
    """Collective. Each of the policy's weights in turn, whole and with its adapter added."""
    shapes = parameter_shapes(model.config.model_copy(update={"heads": "vocabulary"}))
    held = {name.replace("quantized.codes", "weight") for name in model.state_dict()}
    holders = world.gather((world.pipeline_rank, held))
    for name, shape in shapes.items():
        # Some stage has it. On the emulated GPU the others are absent, and do not say which.
        another = (world.pipeline_rank + 1) % world.layout.pipeline
        stage = next((stage for stage, names in holders if name in names), another)
        weight = torch.empty(shape, device=world.device)
        if stage == world.pipeline_rank:
            weight = _effective(model, name).contiguous()
        if world.layout.pipeline > 1:
            dist.broadcast(weight, group=Mesh(world).pipeline, group_src=stage)
        yield name, weight


def _effective(model: Decoder, name: str) -> Tensor:
    owner, _, own_name = name.rpartition(".")
    module = model.get_submodule(owner)
    if not isinstance(module, Linear) or own_name != "weight":
        return whole(getattr(module, own_name))
    if isinstance(packed := module.quantized, nf4.Nf4Matrix):
        weight = nf4.dequantize(whole(packed.codes), whole(packed.scales))
    else:
        weight = whole(module.weight)
    if isinstance(adapter := module.adapter, Adapter):
        weight = weight + adapter.scale * whole(adapter.b) @ whole(adapter.a)
    return weight
