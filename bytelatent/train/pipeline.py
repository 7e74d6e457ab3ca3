"""Forward and backward, for a model whose layers lie on several ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule

from bytelatent.core.batch import Batch
from bytelatent.core.protocols import Reading
from bytelatent.core.shards import local_shard
from bytelatent.models.stage import Stage
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.links import Links
from bytelatent.parallel.mesh import Mesh
from bytelatent.parallel.stages import ONE_STAGE_EACH, Pipeline
from bytelatent.train.executor import ForwardPass, all_to_host
from bytelatent.train.torch_pipelining import (
    CAN_SPLIT_BACKWARD,
    SCHEDULES,
    StaticStage,
    sending_over,
)


class PipelineExecutor:
    """Every stage has the whole batch, so only activations and their gradients travel.

    A rank's stages are one decoder. Its weights stay gathered through an update, and its gradients
    are reduced once, at the end.
    """

    def __init__(self, forward: ForwardPass, pipeline: Pipeline, config: DistributedConfig) -> None:
        self._forward, self._pipeline, self._config = forward, pipeline, config
        self._model, self._world = forward.model, forward.world
        mesh = Mesh(self._world)
        self._group, self._links = mesh.pipeline, Links(mesh)
        self._stages = pipeline.stages_of(self._world.pipeline_rank)
        self._schedules: dict[tuple[int, ...], Any] = {}
        self._batches: Sequence[Batch] = ()
        self._counts: Mapping[str, float] = {}
        self._totals: dict[str, Tensor] = {}

    def accumulate_gradients(
        self, batches: Sequence[Batch], counts: Mapping[str, float]
    ) -> dict[str, Tensor]:
        self._batches, self._counts = batches, counts
        zero = torch.zeros((), device=self._world.device)
        self._totals = dict.fromkeys([*counts, "loss"], zero)
        if (shape := (len(batches), *batches[0].tokens.shape)) not in self._schedules:
            self._schedules = {shape: self._build_schedule(*shape)}
        self._hold_gradients()
        numbers = torch.arange(len(batches))
        inputs = [numbers] if 0 in self._stages else []
        schedule = self._schedules[shape]
        with sending_over(self._links):
            schedule.step(*inputs, number=numbers, target=numbers, return_outputs=False)
        self._reduce_gradients()
        self._join_tied_gradients()
        return self._totals

    def score(self, batches: Sequence[Batch], read: Reading) -> list[Tensor]:
        scores = self.score_on_device(batches, read)
        results = [None if scores is None else all_to_host(scores)]
        dist.broadcast_object_list(results, group=self._group, group_src=self._rank_of_head)
        return cast(list[Tensor], results[0])

    def score_on_device(self, batches: Sequence[Batch], read: Reading) -> list[Tensor] | None:
        """With no backward passes to fit in, a rank does all batches of a stage, then its next."""
        outputs: list[Any] = [()] * len(batches)
        sending: list[dist.Work] = []
        with self._forward.scoring():
            for index in self._stages:
                outputs = self._score_stage(index, batches, read, outputs, sending)
        for work in sending:
            work.wait()
        return outputs if self._rank_of_head == self._world.pipeline_rank else None

    @property
    def _rank_of_head(self) -> int:
        return self._pipeline.rank_of(len(self._pipeline.stages) - 1)

    def _score_stage(
        self,
        index: int,
        batches: Sequence[Batch],
        read: Reading,
        own_outputs: list[Any],
        sending: list[dist.Work],
    ) -> list[Any]:
        """Returns each batch's output, and adds the sends that it starts to `sending`.

        A batch moves on as soon as it is done, so that all ranks work at once. Only from the last
        rank to the first do all batches travel together: a ring of ranks that each wait for the
        next to receive could deadlock.
        """
        pipeline, stage, mine = self._pipeline, self._stages[index], self._world.pipeline_rank
        source = mine if stage.is_first else pipeline.rank_of(index - 1)
        target = mine if stage.is_last else pipeline.rank_of(index + 1)
        closes_the_ring = (pipeline.ranks - 1, 0)

        def send(tensors: Sequence[Tensor]) -> None:
            transfers = [self._links.send(each.contiguous(), target) for each in tensors]
            sending.extend(self._links.start(transfers))

        inputs: Iterable[Any] = own_outputs
        if source != mine:
            inputs = (self._receive(batch, stage, source) for batch in batches)
        if (source, mine) == closes_the_ring:
            inputs = list(inputs)
        outputs = []
        for batch, received in zip(batches, inputs, strict=True):
            outputs.append(self._forward.read(batch, read, stage, received))
            if target != mine and (mine, target) != closes_the_ring:
                send(outputs[-1])
        if (mine, target) == closes_the_ring:
            for output in outputs:
                send(output)
        return outputs

    def _receive(self, batch: Batch, stage: Stage, source: int) -> list[Tensor]:
        shapes = self._model.received_shapes(stage, *batch.tokens.shape)
        device, dtype = self._world.device, self._forward.dtype
        received = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
        self._links.finish([self._links.receive(tensor, source) for tensor in received])
        return received

    def _run(self, stage: Stage, number: int, received: Sequence[Tensor]) -> Any:
        result = self._forward.terms(self._batches[number], self._counts, stage, received)
        if not stage.is_last:
            # torch detaches what a stage returns in place, which a view does not allow.
            return tuple(each.clone() if each._is_view() else each.contiguous() for each in result)
        for name, term in result.items():
            self._totals[name] = self._totals[name] + term.detach()
        return result["loss"]

    def _build_schedule(self, microbatches: int, rows: int, length: int) -> Any:
        """Shapes are given, or torch would find them with an extra forward and backward pass."""
        stages, device = self._pipeline.stages, self._world.device

        def inputs_of(index: int) -> tuple[Tensor, ...]:
            if index == 0:
                return (torch.empty(1, dtype=torch.int64),)
            if index == len(stages):
                return (torch.empty((), requires_grad=True),)
            return tuple(
                torch.empty(shape, dtype=self._forward.dtype, device="meta", requires_grad=True)
                for shape in self._model.received_shapes(stages[index], rows, length)
            )

        built = [
            StaticStage(
                _StageModule(self._model, partial(self._run, stage), stage),
                index,
                len(stages),
                device,
                input_args=inputs_of(index),
                output_args=inputs_of(index + 1),
                group=self._group,
                dw_builder=None if self._can_split_backward(stage) else _put_off_nothing,
            )
            for index, stage in self._stages.items()
        ]
        takes_one = self._pipeline.schedule in ONE_STAGE_EACH
        return SCHEDULES[self._pipeline.schedule](
            built[0] if takes_one else built, microbatches, lambda loss, _: loss, scale_grads=False
        )

    def _can_split_backward(self, stage: Stage) -> bool:
        """Sparse, compiled or recomputed blocks would do all their work in each half."""
        config, is_sparse = self._config, self._model.config.is_sparse
        return CAN_SPLIT_BACKWARD and not (
            is_sparse or config.compile or any(map(config.recomputation_of, stage.layers))
        )

    def _hold_gradients(self) -> None:
        model: Any = self._model
        assert isinstance(model, FSDPModule)
        model.set_is_last_backward(False)
        model.set_reshard_after_backward(False)
        model.set_requires_gradient_sync(False)

    def _reduce_gradients(self) -> None:
        """As torch does for a stage that is an FSDP module of its own."""
        whole = pipelining.PipelineStage(
            self._model, 0, len(self._pipeline.stages), self._world.device, group=self._group
        )
        whole.perform_reduce_grad(1)

    def _join_tied_gradients(self) -> None:
        """Both ends get the same sum, so their copies of the embedding stay equal bit for bit."""
        ends = {self._pipeline.rank_of(n) for n in (0, len(self._pipeline.stages) - 1)}
        mine = self._world.pipeline_rank
        if not self._model.config.embeds_at_both_ends or len(ends) == 1 or mine not in ends:
            return
        if (gradient := self._model.embedding.weight.grad) is None:
            return
        ours, [peer] = local_shard(gradient), ends - {mine}
        theirs = torch.empty_like(ours)
        self._links.finish([self._links.send(ours, peer), self._links.receive(theirs, peer)])
        ours.add_(theirs)


def _put_off_nothing() -> Callable[[], None]:
    """Given this, a stage forms the weights' gradients together with its inputs'."""
    return lambda: None


def borrowed_parameters(pipeline: Pipeline, rank: int) -> list[str]:
    """Where a later rank has the embedding at all, it is a copy, such as a tied head."""
    return [] if pipeline.rank_of(0) == rank else ["embedding.weight"]


class _StageModule(nn.Module):
    """What torch's stage calls, and asks for the parameters whose gradients it may put off."""

    def __init__(
        self, model: nn.Module, run: Callable[[int, Sequence[Tensor]], Any], stage: Stage
    ) -> None:
        super().__init__()
        self.model, self._run, self._is_first = model, run, stage.is_first

    def forward(self, *received: Tensor, number: Tensor) -> Any:
        return self._run(int(number), () if self._is_first else received)
