"""The `launcher` group."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from bytelatent.core.schema import Section

# These become lines of a batch script.
OneLine = Annotated[str, Field(pattern=r"^[^\n\r\x00]+$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Option = Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")]
MountedKey = Literal[
    "data.root_dir",
    "data.tokenizer.path",
    "init_from",
    "objective.teacher",
    "patching.entropy_model",
    "eval.data_dir",
    "eval.harness.include_path",
]


class _Launcher(Section):
    nodes: PositiveInt = 1
    """Machines. The local launcher has one."""
    gpus_per_node: NonNegativeInt = 1
    """Ranks on each. Locally, they take the CPU if there is no GPU. 0 is one rank and no GPU."""
    env: dict[Variable, str] = {}
    """Environment variables of every rank."""
    max_restarts: NonNegativeInt = 0
    """So many times, a run that crashes starts again, unless it crashes twice at one step."""

    @property
    def ranks_per_node(self) -> int:
        return max(1, self.gpus_per_node)

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


class LocalLauncher(_Launcher):
    name: Literal["local"] = "local"
    """Where the run goes: local, slurm or azureml. Under torchrun or srun it is there already."""


class SlurmLauncher(_Launcher):
    name: Literal["slurm"] = "slurm"
    partition: OneLine | None = None
    """slurm: unset, the cluster's default."""
    account: OneLine | None = None
    """slurm: the account that is charged."""
    qos: OneLine | None = None
    """slurm: quality of service."""
    gpu_type: OneLine | None = None
    """slurm: such as h100, where a partition has several."""
    constraint: OneLine | None = None
    """slurm: features that the nodes must have."""
    time_minutes: PositiveInt | None = None
    """slurm: time limit, before which the job saves and requeues. Unset, the partition's."""
    warning_seconds: PositiveInt | None = None
    """slurm: time left for a step and a save. Unset, a quarter of the limit, up to 5 minutes."""
    mem_gb: PositiveInt | None = None
    """slurm: memory on each node. Unset, the partition's default."""
    cpus_per_gpu: PositiveInt = 4
    """slurm: cores for each rank and its data workers."""
    max_parallel: PositiveInt = 256
    """slurm: most runs of a sweep at one time."""
    setup: list[str] = []
    """slurm: shell lines that run first, such as `module load cuda`."""
    sbatch: dict[Option, OneLine | bool | None] = {}
    """slurm: other options of sbatch, such as {exclusive: true, clusters: b}. null drops one."""
    srun_args: list[OneLine] = []
    """slurm: further arguments of srun, such as ['--container-image=pytorch.sqsh']."""
    python: OneLine | None = None
    """slurm: the shell command that starts Python, such as `apptainer exec a.sif python`."""

    @property
    def sbatch_options(self) -> dict[str, str | bool | None]:
        """With their names spelt as sbatch does."""
        return {key.replace("_", "-"): value for key, value in self.sbatch.items()}

    def typed_gpus(self, count: int) -> str | int:
        return f"{self.gpu_type}:{count}" if self.gpu_type and count else count

    @model_validator(mode="after")
    def _check_warning(self) -> Self:
        if self.time_minutes and (self.warning_seconds or 0) > 30 * self.time_minutes:
            raise ValueError(
                "launcher.warning_seconds is more than half of launcher.time_minutes, so the job "
                "would do little but requeue. Lower it, or raise the time."
            )
        return self


class AzureLauncher(_Launcher):
    name: Literal["azureml"] = "azureml"
    compute: str = "azureml:gpu-cluster"
    """azureml: the cluster."""
    environment: str = "azureml:bytelatent@latest"
    """azureml: a registered environment that has the packages in requirements.txt."""
    inputs: dict[MountedKey, str] = {}
    """azureml: config key -> the datastore path that is mounted for it."""
    output: str = "azureml://datastores/workspaceblobstore/paths/bytelatent"
    """azureml: the datastore folder below which dump_dir and the cache are kept."""


Launcher = Annotated[LocalLauncher | SlurmLauncher | AzureLauncher, Field(discriminator="name")]
LAUNCHERS: dict[str, type[Section]] = {
    "local": LocalLauncher,
    "slurm": SlurmLauncher,
    "azureml": AzureLauncher,
}
