"""A layout's process groups."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from bytelatent.parallel.layout import Layout
from bytelatent.parallel.world import World


@dataclass(frozen=True)
class Mesh:
    """Views of the same ranks: as they hold weights, experts and tokens."""

    world: World

    @property
    def sharding(self) -> DeviceMesh:
        """FSDP's. Context ranks are among them, since their gradients add up as data ranks' do."""
        return self._weights["copy", "shard"] if self._layout.copies > 1 else self._weights["shard"]

    @property
    def tensor(self) -> DeviceMesh:
        return self._weights["tensor"]

    @property
    def experts(self) -> DeviceMesh:
        """Where experts lie while they compute: over the expert ranks, then any tensor ranks."""
        return self._experts[("expert", "tensor")[: 1 + (self._layout.tensor > 1)]]

    @property
    def expert_sharding(self) -> DeviceMesh:
        """FSDP's, among the ranks that have the same experts."""
        view = self._experts
        return view["copy", "shard"] if view["copy"].size() > 1 else view["shard"]

    @property
    def pipeline(self) -> dist.ProcessGroup:
        return self._weights.get_group("pipeline")

    def pipeline_copy(self, number: int) -> dist.ProcessGroup:
        """A further group of the pipeline's ranks, with a stream of its own. Collective."""
        group = _copy_of_pipeline(self.pipeline, self.world.device, number)
        self._set_timeout(group)
        return group

    @property
    def context(self) -> dist.ProcessGroup:
        return self._tokens(context=self._layout.context).get_group("context")

    @property
    def ring_and_ulysses(self) -> list[dist.ProcessGroup]:
        view = self._tokens(ring=self._layout.ring, ulysses=self._layout.ulysses)
        return [view.get_group("ring"), view.get_group("ulysses")]

    @property
    def _layout(self) -> Layout:
        return self.world.layout

    @property
    def _weights(self) -> DeviceMesh:
        layout = self._layout
        return self._view(
            pipeline=layout.pipeline, copy=layout.copies, shard=layout.shards, tensor=layout.tensor
        )

    @property
    def _experts(self) -> DeviceMesh:
        layout = self._layout
        return self._view(
            pipeline=layout.pipeline,
            copy=layout.copies * layout.shards // (layout.expert_shards * layout.expert),
            shard=layout.expert_shards,
            expert=layout.expert,
            tensor=layout.tensor,
        )

    def _tokens(self, **context: int) -> DeviceMesh:
        layout = self._layout
        return self._view(rows=layout.pipeline * layout.data, **context, tensor=layout.tensor)

    def _view(self, **sizes: int) -> DeviceMesh:
        mesh = _device_mesh(dist.group.WORLD, self.world.device.type, tuple(sizes.items()))
        for group in mesh.get_all_groups():
            self._set_timeout(group)
        return mesh

    def _set_timeout(self, group: dist.ProcessGroup) -> None:
        """A new group starts with its back end's default, and not with the world's."""
        if dist.get_backend(group) != "fake":
            group.set_timeout(self.world.timeout)


@cache
def _device_mesh(
    default_group: dist.ProcessGroup, device: str, sizes: tuple[tuple[str, int], ...]
) -> DeviceMesh:
    """Made once, however many runs and evaluations a process has."""
    names, shape = zip(*sizes, strict=True)
    return init_device_mesh(device, shape, mesh_dim_names=names)


@cache
def _copy_of_pipeline(
    pipeline: dist.ProcessGroup, device: torch.device, number: int
) -> dist.ProcessGroup:
    """Made once for each `number`."""
    if pipeline.bound_device_id is not None:
        # A split involves this pipeline's ranks only, where a new group would involve all.
        group = dist.split_group(pipeline, [list(range(pipeline.size()))])
        assert group is not None
        return group
    ranks = dist.get_world_size()
    pipelines = ranks // pipeline.size()
    members = [list(range(first, ranks, pipelines)) for first in range(pipelines)]
    group, _ = dist.new_subgroups_by_enumeration(members)
    # Such a group connects in its first operation, in which all of its ranks must take part.
    dist.all_reduce(torch.zeros(1, device=device), group=group)
    return group
