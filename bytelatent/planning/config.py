"""The keys that apps.plan has besides those of apps.train."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from bytelatent.core.schema import Section
from bytelatent.system.gpus import GPUS, Gpu, gpu_named


class PlanConfig(Section):
    world_size: PositiveInt | None = None
    """Ranks of the job. Unset, the launcher's."""
    gpu: str = "H100"
    """H100, H100-PCIe, H100-NVL, H200, A100 or A100-40GB."""
    gpu_memory_gib: PositiveFloat | None = None
    """Takes the place of the named GPU's memory."""
    gpu_teraflops: PositiveFloat | None = None
    """Takes the place of its dense bf16 rate."""
    mfu: Annotated[float, Field(gt=0, le=1)] = 0.4
    """The share of that rate that the run is assumed to reach."""
    layouts: NonNegativeInt = 0
    """List this many of the layouts that fit, the fastest first."""
    emulate: bool = False
    """Also make real updates of the fullest rank on an emulated GPU, and count what they ask."""
    as_json: bool = Field(False, alias="json")
    """Print one JSON object."""

    @property
    def device(self) -> Gpu:
        named = gpu_named(self.gpu) or GPUS["H100"]
        return named._replace(
            memory_gib=self.gpu_memory_gib or named.memory_gib,
            teraflops=self.gpu_teraflops or named.teraflops,
        )

    @model_validator(mode="after")
    def _check_gpu(self) -> Self:
        if not (gpu_named(self.gpu) or (self.gpu_memory_gib and self.gpu_teraflops)):
            raise ValueError(
                f"There are no figures for gpu={self.gpu}. Name one of {', '.join(GPUS)}, or "
                "give both gpu_memory_gib and gpu_teraflops."
            )
        return self
