"""The run config, and the checks that span its sections."""

from collections.abc import Callable
from typing import Annotated, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from bytelatent.checkpoint.config import CheckpointConfig
from bytelatent.core.schema import Section
from bytelatent.data.config import DataConfig
from bytelatent.evaluation.config import EvalConfig
from bytelatent.launchers.config import Launcher, LocalLauncher
from bytelatent.models.config import ModelConfig
from bytelatent.objectives.config import ObjectiveConfig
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
    seed: int = 42
    """Decides the initial weights and the order of the data."""
    init_from: str | None = None
    """A run, checkpoint, Hugging Face folder or hub name: its model and tokenizer start the run."""
    probe_freq: PositiveInt | None = None
    """Steps between records of activation, weight and gradient sizes in probes.jsonl."""
    async_eval_gpus: PositiveInt | None = None
    """GPUs of the separate job that evaluates each checkpoint. Unset, training pauses for it."""
    model: ModelConfig = ModelConfig()
    data: DataConfig
    optim: OptimConfig = OptimConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    distributed: DistributedConfig = DistributedConfig()
    launcher: Launcher = LocalLauncher()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    logging: LoggingConfig = LoggingConfig()
    profiling: ProfilingConfig = ProfilingConfig()
    stop: StopConfig = StopConfig()
    resume: ResumeConfig = ResumeConfig()

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if broken := [rule.message for rule in REFUSED if rule.applies(self)]:
            raise ValueError("\n".join(broken))
        return self


class Rule(NamedTuple):
    applies: Callable[[RunConfig], bool]
    message: str


REFUSED = (
    Rule(
        lambda c: c.launcher.name == "local" and c.launcher.nodes > 1,
        "The local launcher has one node. For more, use launcher=slurm or launcher=azureml.",
    ),
    Rule(
        lambda c: bool(c.distributed.layers_per_stage and c.distributed.stage_layers),
        "Both cut the pipeline: set distributed.layers_per_stage or distributed.stage_layers "
        "to null.",
    ),
    Rule(
        lambda c: max(c.distributed.recompute_layers or [0]) >= c.model.n_layers,
        "distributed.recompute_layers counts from 0, and must stay below model.n_layers.",
    ),
    Rule(
        lambda c: (
            c.distributed.full_activation_checkpointing and bool(c.distributed.recompute_operations)
        ),
        "distributed.recompute_operations is selective. "
        "Set distributed.full_activation_checkpointing=false.",
    ),
    Rule(
        lambda c: c.distributed.fsdp_type == "no_shard" and c.distributed.dp_replicate > 1,
        "no_shard copies the model to every rank. For distributed.dp_replicate, use full_shard.",
    ),
    Rule(
        lambda c: (
            c.distributed.full_activation_checkpointing
            and c.distributed.selective_activation_checkpointing
        ),
        "Turn on one of distributed.full_activation_checkpointing and "
        "distributed.selective_activation_checkpointing, not both.",
    ),
    Rule(
        lambda c: c.model.attn_impl == "flex_attention" and bool(c.model.attention_dropout),
        "FlexAttention has no dropout. Set model.attention_dropout=0 or model.attn_impl=auto.",
    ),
    Rule(
        lambda c: (
            c.model.attn_impl == "xformers"
            and (c.model.positions == "alibi" or c.model.attention_softcap is not None)
        ),
        "xformers has neither ALiBi nor soft-capping here. Set model.attn_impl=auto.",
    ),
    Rule(
        lambda c: (
            c.model.positions == "learned"
            and c.data.seq_len > (c.model.max_seqlen or c.data.seq_len)
        ),
        "Learned positions end at model.max_seqlen. Lower data.seq_len to it.",
    ),
)
