"""The run config."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from rich.pretty import pretty_repr

from bytelatent.checkpoint.config import CheckpointConfig
from bytelatent.config.refusals import REFUSED
from bytelatent.core.schema import Section
from bytelatent.data.config import DataConfig
from bytelatent.evaluation.config import EvalConfig
from bytelatent.launchers.config import Launcher, LocalLauncher
from bytelatent.models.blt.config import PatchingConfig
from bytelatent.models.config import ModelConfig
from bytelatent.models.lora.config import LoraConfig
from bytelatent.objectives.config import NextTokenConfig, ObjectiveConfig
from bytelatent.optim.config import OptimConfig
from bytelatent.parallel.config import DistributedConfig
from bytelatent.train.config import LoggingConfig, ProfilingConfig, ResumeConfig, StopConfig

GROUPS = ("model", "data", "optim", "distributed", "eval", "objective", "launcher")
Name = Annotated[str, Field(min_length=1)]


class RunConfig(Section):
    name: Name = "run"
    """Names the run's folder."""
    dump_dir: Name = "runs/${name}"
    """The run folder. Running again resumes it."""
    steps: PositiveInt = 1000
    """Updates in the whole run."""
    epochs: PositiveFloat | None = None
    """Post-training: passes over the examples, from which steps is then derived."""
    tokens: PositiveInt | None = None
    """Pretraining: the run's length in place of steps, as in 20B, or 20x the parameters."""
    flops: PositiveFloat | None = None
    """Pretraining: the same as a budget of compute, as in 1e18, from which tokens follows."""
    seed: int = 42
    """Decides the initial weights and the order of the data."""
    init_from: str | None = None
    """A run, checkpoint, Hugging Face folder or hub name: its model and tokenizer start the run."""
    branch_from: Name | None = None
    """A run or checkpoint, whose step, weights, optimizer and data position this run takes over."""
    anneal: bool = False
    """In a branch, sets optim's keys so that the rate falls linearly from the parent's to 0."""
    metric: Name | None = None
    """What a search optimizes and a report ranks by, such as piqa/acc. Unset, validation's."""
    probe_freq: PositiveInt | None = None
    """Steps between statistics of activations, attention, weights and gradients in probes.jsonl."""
    async_eval_gpus: PositiveInt | None = None
    """GPUs of the separate job that evaluates each checkpoint. Unset, training pauses for it."""
    plugins: list[Name] = []
    """Python files that register optimizers, objectives, callbacks, rewards or parts of a model."""
    callbacks: list[str | dict[str, Any]] = []
    """Registered callbacks: each a name, or {name: NAME, ...} with its keyword arguments."""
    model: ModelConfig = ModelConfig()
    data: DataConfig
    optim: OptimConfig = OptimConfig()
    objective: ObjectiveConfig = NextTokenConfig()
    lora: LoraConfig = LoraConfig()
    patching: PatchingConfig = PatchingConfig()
    distributed: DistributedConfig = DistributedConfig()
    launcher: Launcher = LocalLauncher()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    logging: LoggingConfig = LoggingConfig()
    profiling: ProfilingConfig = ProfilingConfig()
    stop: StopConfig = StopConfig()
    resume: ResumeConfig = ResumeConfig()

    @property
    def features(self) -> list[str]:
        """The names of those that take part in resolving and building the run."""
        is_wanted = {
            "pretraining": self.objective.reads == "text",
            "distillation": self.objective.name == "distill",
            "posttrain": self.objective.reads != "text",
            "lora": self.lora.rank is not None,
            "experts": self.model.moe is not None,
            "mtp": self.model.mtp.depth > 0,
            "diffusion": self.model.diffusion is not None,
            "blt": self.model.blt is not None,
        }
        return [name for name in is_wanted if is_wanted[name]]

    @property
    def has_rows_of_any_length(self) -> bool:
        return self.objective.reads != "text" and not self.data.packing

    @property
    def named_callbacks(self) -> list[tuple[str, dict[str, Any]]]:
        """Each one's name and keyword arguments."""
        entries = [
            {"name": each} if isinstance(each, str) else dict(each) for each in self.callbacks
        ]
        return [(str(entry.pop("name")), entry) for entry in entries]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(pretty_repr(self, max_width=100))

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if broken := [rule.message for rule in REFUSED if rule.applies(self)]:
            raise ValueError("\n".join(broken))
        return self
