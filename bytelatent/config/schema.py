"""The run config, and the checks that span its sections."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from rich.pretty import pretty_repr

from bytelatent.checkpoint.config import CheckpointConfig
from bytelatent.core.built_ins import OPTIMIZERS
from bytelatent.core.schema import Section
from bytelatent.data.config import DataConfig, ExamplesConfig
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
    seed: int = 42
    """Decides the initial weights and the order of the data."""
    init_from: str | None = None
    """A run, checkpoint, Hugging Face folder or hub name: its model and tokenizer start the run."""
    probe_freq: PositiveInt | None = None
    """Steps between statistics of activations, attention, weights and gradients in probes.jsonl."""
    async_eval_gpus: PositiveInt | None = None
    """GPUs of the separate job that evaluates each checkpoint. Unset, training pauses for it."""
    plugins: list[Name] = []
    """Python files that register optimizers, objectives, callbacks or parts of a model."""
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
            "posttrain": self.objective.reads != "text",
            "lora": self.lora.rank is not None,
            "experts": self.model.moe is not None,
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


class Rule(NamedTuple):
    applies: Callable[[RunConfig], bool]
    message: str


REFUSED = (
    Rule(
        lambda c: any(isinstance(each, dict) and "name" not in each for each in c.callbacks),
        "An entry of callbacks has no name. Write it as {name: NAME, ...}.",
    ),
    Rule(
        lambda c: (
            (c.distributed.offload_optimizer or c.optim.moments_dtype != "fp32")
            and not all(map(OPTIMIZERS.is_built_in, c.optim.optimizer_names))
        ),
        "A registered optimizer keeps its own state. Set distributed.offload_optimizer=false and "
        "optim.moments_dtype=fp32.",
    ),
    Rule(
        lambda c: (
            c.objective.reads == "text"
            and (c.epochs is not None or bool(c.data.changed_keys(ExamplesConfig.model_fields)))
        ),
        "epochs, and the keys of data that are for post-training, do nothing with "
        "objective=next_token. Choose another objective, such as sft.",
    ),
    Rule(
        lambda c: (
            c.objective.reads != "text"
            and bool(c.data.changed_keys({"sources_after", "n_views", "text_field", "text_unit"}))
        ),
        "data.sources_after, n_views, text_field and text_unit are for objective=next_token.",
    ),
    Rule(
        lambda c: c.objective.reads == "prompts" and c.data.packing,
        "Rollouts are not packed. Set data.packing=false.",
    ),
    Rule(
        lambda c: (c.objective.reads == "canvases") != (c.model.diffusion is not None),
        "A model with model.diffusion trains by objective=block_diffusion, and no other does.",
    ),
    Rule(
        lambda c: bool(c.model.diffusion and c.model.diffusion.canvas_length >= c.data.seq_len),
        "A row must hold a prompt and at least one canvas. Lower model.diffusion.canvas_length "
        "below data.seq_len, or raise that.",
    ),
    Rule(
        lambda c: c.objective.reads == "canvases" and c.data.packing,
        "Block diffusion has one example in each row. Set data.packing=false.",
    ),
    Rule(
        lambda c: (
            bool(c.model.diffusion and not c.model.diffusion.self_conditioning)
            and c.objective.reads == "canvases"
            and "self_conditioning_rate" in c.objective.changed_keys()
        ),
        "objective.self_conditioning_rate needs model.diffusion.self_conditioning=true.",
    ),
    Rule(
        lambda c: bool(c.model.blt) and c.objective.reads not in ("text", "demonstrations"),
        "A BLT trains by objective=next_token or sft.",
    ),
    Rule(
        lambda c: (
            bool(c.model.blt or c.data.text_unit == "bytes") and c.data.tokenizer.name != "bytes"
        ),
        "A BLT, and data.text_unit=bytes, need data.tokenizer.name=bytes.",
    ),
    Rule(
        lambda c: not c.model.blt and bool(c.patching.changed_keys()),
        "The keys of patching are for a BLT. Add model=blt_1b, say.",
    ),
    Rule(
        lambda c: bool(
            c.patching.entropy_model
            and c.model.blt
            and (c.init_from or not c.model.blt.patcher.needs_entropies)
        ),
        "patching.entropy_model is unused by the rules space and static, and with init_from, "
        "which brings its own. Set it to null.",
    ),
    Rule(
        lambda c: bool(c.model.blt and c.lora.saves_only_adapters and not c.init_from),
        "Adapters alone would leave a new BLT's patcher unsaved. Set init_from, or "
        "lora.save_base=true.",
    ),
    Rule(
        lambda c: bool(c.model.blt and c.lora.local_layers),
        "LU-LoRA is not for a BLT. Set lora.local_layers=0.",
    ),
    Rule(
        lambda c: "muon" in c.optim.optimizer_names and c.lora.rank is not None,
        "Muon trains whole matrices, which LoRA freezes. Set optim.name=adamw.",
    ),
    Rule(
        lambda c: bool(c.model.mup_base_dim and c.model.init_base_std),
        "muP needs initial weights that follow the width. Set model.init_base_std=null.",
    ),
    Rule(
        lambda c: c.objective.reads != "text" and c.data.ramp_up is not None,
        "data.ramp_up is for objective=next_token.",
    ),
    Rule(
        lambda c: (
            c.distributed.async_tp and not c.distributed.compile and c.distributed.tp_size > 1
        ),
        "distributed.async_tp is a pass of the compiler. Set distributed.compile=true.",
    ),
    Rule(
        lambda c: c.model.heads not in (c.objective.heads, "both"),
        "The objective needs another head. Leave model.heads unset.",
    ),
    Rule(
        lambda c: (
            c.model.heads == "value"
            and c.eval.enabled
            and bool(c.eval.harness.tasks or c.eval.prompts)
        ),
        "A reward model has no logits. Empty eval.harness.tasks and eval.prompts.",
    ),
    Rule(
        lambda c: c.lora.local_layers >= c.model.n_layers,
        "lora.local_layers must leave at least one block to backpropagation.",
    ),
    Rule(
        lambda c: bool(c.model.routing.bias_rate) and not c.lora.is_trained("router"),
        "LoRA freezes the routers. Set model.routing.bias_rate=0, or lora.trained=[router].",
    ),
    Rule(
        lambda c: c.model.routing.frozen and "router" in c.lora.trained,
        "model.routing.frozen and lora.trained=[router] contradict each other. Keep one.",
    ),
    Rule(
        lambda c: (
            c.model.routing.differs_from_inference
            and c.objective.reads in ("pairs", "outcomes", "prompts")
        ),
        "Preferences and RL compare scores, which capacity, router noise and forced balance "
        "would bias. Turn those off in model.routing.",
    ),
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
        lambda c: c.model.attn_impl == "xformers" and c.objective.reads in ("pairs", "canvases"),
        "xformers has no mask for preference pairs or for a canvas. Set model.attn_impl=auto.",
    ),
    Rule(
        lambda c: (
            c.model.positions == "learned"
            and c.data.seq_len > (c.model.max_seqlen or c.data.seq_len)
        ),
        "Learned positions end at model.max_seqlen. Lower data.seq_len to it.",
    ),
)
