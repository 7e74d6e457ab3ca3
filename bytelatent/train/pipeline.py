"""Forward and backward, for a model whose layers lie on several ranks."""

from collections.abc import Callable, Mapping, Sequence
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
from bytelatent.parallel.mesh import Mesh
from bytelatent.parallel.stages import ONE_STAGE_EACH, Pipeline
from bytelatent.train.executor import ForwardPass

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zero_bubble_v": pipelining.ScheduleZBVZeroBubble,
    "dual_pipe_v": pipelining.ScheduleDualPipeV,
}


class PipelineExecutor:
    """Every stage has the whole batch, so only activations and their gradients travel.

    A rank's stages are one decoder. Its weights stay gathered through an update, and its gradients
    are reduced once, at the end.
    """

    def __init__(self, forward: ForwardPass, pipeline: Pipeline, config: DistributedConfig) -> None:
        self._forward, self._pipeline, self._config = forward, pipeline, config
        self._model, self._world = forward.model, forward.world
        self._group = Mesh(self._world).pipeline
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
        self._schedules[shape].step(*inputs, number=numbers, target=numbers, return_outputs=False)
        self._reduce_gradients()
        self._join_tied_gradients()
        return self._totals

    def score(self, batches: Sequence[Batch], read: Reading) -> list[Tensor]:
        """With no backward passes to fit in, a stage simply does all batches before the next."""
        pipeline, mine = self._pipeline, self._world.pipeline_rank
        handed: list[Any] = [()] * len(batches)
        sending: list[Any] = []
        with self._forward.scoring():
            for index, stage in self._stages.items():
                for number, batch in enumerate(batches):
                    if index and (source := pipeline.rank_of(index - 1)) != mine:
                        handed[number] = self._receive(batch, stage, source)
                    handed[number] = self._forward.read(batch, read, stage, handed[number])
                if not stage.is_last and (target := pipeline.rank_of(index + 1)) != mine:
                    sending += [
                        dist.isend(each.contiguous(), group=self._group, group_dst=target)
                        for outputs in handed
                        for each in outputs
                    ]
        for transfer in sending:
            transfer.wait()
        last = pipeline.rank_of(len(pipeline.stages) - 1)
        results = [each.cpu() if last == mine else None for each in handed]
        dist.broadcast_object_list(results, group=self._group, group_src=last)
        return cast(list[Tensor], results)

    def _receive(self, batch: Batch, stage: Stage, source: int) -> list[Tensor]:
        shapes = self._model.received_shapes(stage, *batch.tokens.shape)
        device, dtype = self._world.device, self._forward.dtype
        received = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
        for tensor in received:
            dist.recv(tensor, group=self._group, group_src=source)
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
            pipelining.PipelineStage(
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
        return _SCHEDULES[self._pipeline.schedule](
            built[0] if takes_one else built, microbatches, lambda loss, _: loss, scale_grads=False
        )

    def _can_split_backward(self, stage: Stage) -> bool:
        """Experts, and compiled or recomputed blocks, would do all their work in each half."""
        config, has_experts = self._config, self._model.config.moe is not None
        return not (
            has_experts or config.compile or any(map(config.recomputation_of, stage.layers))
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
        if not self._model.config.ties_head or len(ends) == 1 or mine not in ends:
            return
        if (gradient := self._model.embedding.weight.grad) is None:
            return
        ours, [peer] = local_shard(gradient), ends - {mine}
        theirs = torch.empty_like(ours)
        exchange = [
            dist.P2POp(kind, tensor, group=self._group, group_peer=peer)
            for kind, tensor in ((dist.isend, ours), (dist.irecv, theirs))
        ]
        for transfer in dist.batch_isend_irecv(exchange):
            transfer.wait()
        ours.add_(theirs)


def _put_off_nothing() -> Callable[[], None]:
    """Given this, a stage forms the weights' gradients together with its inputs'."""
    return lambda: None


def borrowed_parameters(pipeline: Pipeline, rank: int) -> list[str]:
    """Where a later rank has the embedding at all, it is the tied head's copy."""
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
