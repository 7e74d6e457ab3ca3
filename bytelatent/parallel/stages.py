"""Cuts the layers into a pipeline's stages, and deals those to its ranks."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from bytelatent.core.errors import UserError
from bytelatent.models.stage import Stage
from bytelatent.parallel.config import DistributedConfig, Schedule

ONE_STAGE_EACH = ("gpipe", "1f1b")
# Out along the ranks and back again, so that rank 0 has both the embedding and the head.
V_SHAPED = ("zero_bubble_v", "dual_pipe_v")


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[Stage, ...]
    ranks: int
    schedule: Schedule
    microbatches: int

    def rank_of(self, stage: int) -> int:
        if self.schedule in V_SHAPED:
            return min(stage, len(self.stages) - 1 - stage)
        return stage % self.ranks

    def stages_of(self, rank: int) -> dict[int, Stage]:
        return {n: stage for n, stage in enumerate(self.stages) if self.rank_of(n) == rank}

    def __str__(self) -> str:
        sizes = ", ".join(str(len(stage.layers)) for stage in self.stages)
        return f"{self.schedule} over {self.microbatches} microbatch(es), stages of {sizes} layers"


def plan_pipeline(config: DistributedConfig, layers: int, microbatches: int) -> Pipeline:
    """Without pipeline parallelism, it is one stage."""
    ranks, schedule = config.pp_size, config.pp_schedule
    if ranks == 1:
        return Pipeline((Stage(range(layers)),), 1, "1f1b", microbatches)
    edges = list(accumulate(_stage_sizes(config, layers), initial=0))
    count = len(edges) - 1
    stages = tuple(
        Stage(range(*span), n == 0, n == count - 1) for n, span in enumerate(pairwise(edges))
    )
    if schedule == "auto" and count > ranks:
        schedule = "interleaved_1f1b"
    elif schedule == "auto":
        schedule = "1f1b" if microbatches >= ranks else "gpipe"
    _check(pipeline := Pipeline(stages, ranks, schedule, microbatches))
    return pipeline


def _stage_sizes(config: DistributedConfig, layers: int) -> list[int]:
    ranks = config.pp_size
    if sizes := config.stage_layers:
        if sum(sizes) != layers or not all(sizes[1:-1]):
            raise UserError(
                f"distributed.stage_layers={sizes} must add up to model.n_layers={layers}, "
                "and only its first and last stage may have no layer."
            )
        return sizes
    if each := config.layers_per_stage:
        wanted = -(-layers // each)
        count = ranks * (-(-wanted // ranks) if config.round_stages == "up" else wanted // ranks)
        if not 0 < count <= layers:
            raise UserError(
                f"distributed.layers_per_stage={each} makes {wanted} stage(s) of the {layers} "
                f"layers, which cannot be rounded {config.round_stages} to a multiple of {ranks}."
            )
        return [layers // count + (n < layers % count) for n in range(count)]
    count = ranks * (1 if config.pp_schedule in ("auto", *ONE_STAGE_EACH) else 2)
    if count > layers + 2:
        raise UserError(
            f"{layers} layers, the embedding and the head cannot fill {count} pipeline stages."
        )
    return _balanced(layers, count)


def _balanced(layers: int, count: int) -> list[int]:
    """The embedding and the head count as a layer each."""
    each, spare = divmod(layers + 2, count)
    # Early stages hold the most activations, and the last one has the logits.
    favoured = [*reversed(range(count - 1)), count - 1][:spare]
    return [each + (n in favoured) - (n in (0, count - 1)) for n in range(count)]


def _check(pipeline: Pipeline) -> None:
    count, ranks, batches = len(pipeline.stages), pipeline.ranks, pipeline.microbatches
    name = f"The pipeline schedule {pipeline.schedule}"
    each = 1 if pipeline.schedule in ONE_STAGE_EACH else 2 if pipeline.schedule in V_SHAPED else 0
    if count % ranks or (each and count != each * ranks):
        needed = f"{each} stage(s)" if each else "equally many stages"
        raise UserError(f"{name} needs {needed} on each of its {ranks} ranks, but has {count}.")
    origin = f"but data.global_batch_size and data.batch_size give each data rank {batches}"
    if pipeline.schedule in ("1f1b", "dual_pipe_v") and batches < count:
        raise UserError(f"{name} needs at least {count} microbatches, {origin}.")
    if not each and batches % max(1, batches // ranks):
        raise UserError(f"{name} needs microbatches in equal rounds of about {ranks}, {origin}.")
