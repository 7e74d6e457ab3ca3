"""The `distributed` group."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from bytelatent.core.errors import UserError
from bytelatent.core.schema import Precision, Section


class DistributedConfig(Section):
    fsdp_type: Literal["full_shard", "no_shard"] = "full_shard"
    """Shard weights, gradients and optimizer state among the ranks, or copy them to each."""
    dp_replicate: PositiveInt = 1
    """Hybrid sharding: this many copies of the model, each sharded among its share of the ranks."""
    tp_size: PositiveInt = 1
    """Ranks that split each matmul. Only 1 is supported."""
    compile: bool = False
    """Compile each block."""
    model_dtype: Precision = "bf16"
    """Compute precision. Master weights, optimizer state and reductions are always fp32."""
    matmul_allow_tf32: bool = False
    """Let a GPU round the inputs of fp32 matmuls to TF32."""
    selective_activation_checkpointing: bool = False
    """Keep the results of matmuls and attention, and recompute the rest in the backward pass."""
    full_activation_checkpointing: bool = False
    """Keep each block's input only, and recompute the block in the backward pass."""
    deterministic: bool = False
    """Use deterministic kernels, which a bit-for-bit resume needs on a GPU."""
    timeout_minutes: PositiveFloat = 30.0
    """How long a rank waits for the others before it fails."""

    def mesh_shape(self, ranks: int) -> tuple[int, int]:
        """The copies of the model, and the ranks that share each."""
        if ranks % self.dp_replicate:
            divisors = ", ".join(str(n) for n in range(1, ranks + 1) if ranks % n == 0)
            raise UserError(
                f"distributed.dp_replicate={self.dp_replicate} does not divide the {ranks} "
                f"rank(s) of this job. Use one of: {divisors}."
            )
        copies = ranks if self.fsdp_type == "no_shard" else self.dp_replicate
        return copies, ranks // copies
