"""Completions of prompts, and their rewards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bytelatent.core.shards import fill, whole
from bytelatent.generation.config import Sampling
from bytelatent.generation.text_model import TextModel
from bytelatent.models.building import parameter_shapes
from bytelatent.models.decoder import Decoder
from bytelatent.models.layers import Linear
from bytelatent.models.lora import nf4
from bytelatent.models.lora.adapters import Adapter
from bytelatent.parallel.mesh import Mesh
from bytelatent.parallel.world import World
from bytelatent.posttrain.judging import outcome_rewards
from bytelatent.posttrain.rewards import Question, RewardFunction, call_each
from bytelatent.pretrained.loading import working_apart

Item = TypeVar("Item")
Answer = TypeVar("Answer")
# A prompt's tokens, and a seed.
Order = tuple[list[int], int]


class Completion(NamedTuple):
    tokens: list[int]
    """With the token that ended it."""
    text: str
    has_ended: bool


class Sampler(Protocol):
    def __call__(self, orders: Sequence[Order]) -> list[Completion]:
        """Collective. From the policy's present weights; every rank gets all completions."""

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
    model: TextModel, world: World, sampling: Sampling, orders: Sequence[Order]
) -> list[Completion]:
    def sample(mine: Sequence[Order]) -> list[Completion]:
        rows = model.go_on([tokens for tokens, _ in mine], sampling, [seed for _, seed in mine])
        return [
            Completion(
                [*row.tokens, *[row.end_token or 0] * row.has_ended], row.text(), row.has_ended
            )
            for row in rows
        ]

    return shared_out(orders, sample, model.decoder, world)


@dataclass(frozen=True)
class Replica:
    """A copy of the policy on the training ranks, in a layout for generating."""

    model: TextModel
    world: World
    sampling: Sampling
    weights: Callable[[], Iterator[tuple[str, Tensor]]]

    def __call__(self, orders: Sequence[Order]) -> list[Completion]:
        state = self.model.decoder.state_dict()
        for name, weight in self.weights():
            fill({name: state[name]}, lambda _, region, weight=weight: weight[region])  # type: ignore[misc]
        return complete(self.model, self.world, self.sampling, orders)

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


@dataclass(frozen=True)
class Judge:
    functions: Sequence[RewardFunction]
    missing_eos_penalty: float
    world: World
    model: TextModel | None = None
    """A reward model, held as `world` says."""

    def __call__(self, cases: Sequence[tuple[Question, Completion]]) -> list[float]:
        """Collective. Every rank gives all cases, and gets all rewards."""
        world = self.world
        with world.together():
            mine = [
                call_each(self.functions, question, completion.text)
                - self.missing_eos_penalty * (not completion.has_ended)
                for question, completion in cases[world.rank :: world.size]
            ]
        shares = world.gather(mine)
        rewards = [shares[n % world.size][n // world.size] for n in range(len(cases))]
        if (model := self.model) is None:
            return rewards

        def judge(some: Sequence[tuple[Question, Completion]]) -> list[float]:
            return outcome_rewards(model, [q.prompt for q, _ in some], [c.text for _, c in some])

        judged = shared_out(cases, judge, model.decoder, world)
        return [first + second for first, second in zip(rewards, judged, strict=True)]
