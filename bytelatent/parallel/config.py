"""The `distributed` group."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from bytelatent.core.schema import Precision, Section

Schedule = Literal[
    "auto", "gpipe", "1f1b", "interleaved_1f1b", "zero_bubble", "zero_bubble_v", "dual_pipe_v"
]
Operation = Literal["matmul", "attention"]


class DistributedConfig(Section):
    fsdp_type: Literal["full_shard", "no_shard"] = "full_shard"
    """Shard weights, gradients and optimizer state among the data ranks, or copy them to each."""
    dp_replicate: PositiveInt = 1
    """Hybrid sharding: this many copies of the model, each sharded among its share of the ranks."""
    reshard_after_forward: bool | None = None
    """Free gathered weights after each pass, not each update. Unset, unless a GPU has the room."""
    reduce_each_microbatch: bool | None = None
    """Reduce gradients after each microbatch, not each update. Unset, unless a GPU has the room."""
    tp_size: PositiveInt = 1
    """Ranks that split each matmul and the vocabulary, and between matmuls the sequence."""
    async_tp: bool = False
    """Overlap their messages with the matmuls. It needs compile, and GPUs that NVLink joins."""
    ep_size: PositiveInt = 1
    """Of the data and context ranks, so many share out each layer's experts and trade tokens."""

    cp_size: PositiveInt = 1
    """Ranks that split the tokens of each row."""
    ulysses_size: PositiveInt | None = None
    """Of those, so many trade tokens for heads. 1 is a pure ring. Unset, as the KV heads allow."""

    pp_size: PositiveInt = 1
    """Ranks that split the layers."""
    pp_schedule: Schedule = "auto"
    """gpipe, 1f1b, interleaved_1f1b, zero_bubble, zero_bubble_v or dual_pipe_v. auto is a 1F1B."""
    layers_per_stage: PositiveInt | None = None
    """Sets the number of stages. Unset, they are balanced, embedding and head counted."""
    round_stages: Literal["up", "down"] = "up"
    """How that number becomes a multiple of pp_size."""
    stage_layers: Annotated[list[NonNegativeInt], Field(min_length=2)] | None = None
    """The number of layers in each stage, in place of layers_per_stage."""

    compile: bool = False
    """Compile each block."""
    fuse_kernels: bool | None = None
    """Join a compiled block's projections and use our GPU kernels. Unset, if there is the room."""
    model_dtype: Precision | Literal["auto"] = "bf16"
    """Compute precision. auto is bf16 on a GPU and fp32 on a CPU. Master weights stay fp32."""
    float8: Literal["tensorwise", "rowwise"] | None = None
    """The blocks' matmuls in float8, with a scale for each tensor (faster) or row (closer)."""
    gradient_dtype: Precision = "fp32"
    """In which gradients are reduced among ranks, and unsharded ones are accumulated."""
    matmul_allow_tf32: bool = False
    """Let a GPU round the inputs of fp32 matmuls to TF32."""

    selective_activation_checkpointing: bool = False
    """Keep the results of matmuls and attention, and recompute the rest in the backward pass."""
    full_activation_checkpointing: bool = False
    """Keep each block's input only, and recompute the block in the backward pass."""
    recompute_layers: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """Recompute only these layers, counted from 0: in full, unless it is selective."""
    recompute_operations: list[Operation] = []
    """Recompute selectively, and these too: matmul, attention."""
    offload_activations: bool = False
    """Keep in host memory what the blocks save for the backward pass."""
    offload_optimizer: bool = False
    """Keep the optimizer's moments in host memory."""

    deterministic: bool = False
    """Use deterministic kernels, which a bit-for-bit resume needs on a GPU."""
    timeout_minutes: PositiveFloat = 30.0
    """How long a rank waits for the others before it fails."""

    @property
    def idle_keys(self) -> list[str]:
        """Those that are set for an axis which is not in use."""
        keys = ["pp_schedule", "layers_per_stage", "round_stages", "stage_layers"] * (
            self.pp_size == 1
        )
        keys += ["async_tp"] * (self.tp_size == 1)
        keys += ["ulysses_size"] * (self.cp_size == 1)
        keys += ["reshard_after_forward", "reduce_each_microbatch"] * (self.pp_size > 1)
        return self.changed_keys(keys)

    def precision_on(self, device_type: str) -> Precision:
        if self.model_dtype == "auto":
            return "bf16" if device_type == "cuda" else "fp32"
        return self.model_dtype

    def fuses(self, layer: int | None) -> bool:
        """On a GPU. float8 scales each matrix by itself, and the compiler fuses its casts into the
        plain norms. A recomputed block keeps nothing that the kernels could save."""
        is_plain = not (self.float8 or self.recomputation_of(layer))
        return bool(self.fuse_kernels) and self.compile and is_plain

    def recomputation_of(self, layer: int | None) -> Literal["full", "selective"] | None:
        chosen = self.recompute_layers
        if chosen is not None and layer not in chosen:
            return None
        if self.selective_activation_checkpointing or self.recompute_operations:
            return "selective"
        return "full" if self.full_activation_checkpointing or chosen else None
