"""Spends the memory that a run leaves free on doing less."""

from dataclasses import replace

from bytelatent.planning.memory import peak_memory
from bytelatent.planning.setting import Setting

# The rest is for the estimate's error, for CUDA and NCCL, and for what a user's own code holds.
_SPENDABLE = 0.7
# A key of `distributed` -> its value that takes memory, in the order of gain for each byte.
SPENDING = {"fuse_kernels": True, "reshard_after_forward": False, "reduce_each_microbatch": False}


def spend_headroom(setting: Setting, device_bytes: float) -> Setting:
    """Settles each of these keys that is unset. The outcome depends on the config and on the kind
    of GPU alone, so a resume settles them as the run did."""
    unset = [key for key in SPENDING if getattr(setting.distributed, key) is None]
    setting = _with(setting, {key: not SPENDING[key] for key in unset})
    if setting.distributed.gradient_dtype != "fp32":
        # Unreduced gradients add up in this type, which would round once for every microbatch.
        unset = [key for key in unset if key != "reduce_each_microbatch"]
    for key in unset:
        spending = _with(setting, {key: SPENDING[key]})
        stages = range(setting.layout.pipeline)
        peaks = (sum(peak_memory(spending, stage).values()) for stage in stages)
        if all(peak <= _SPENDABLE * device_bytes for peak in peaks):
            setting = spending
    return setting


def _with(setting: Setting, values: dict[str, bool]) -> Setting:
    return replace(setting, distributed=setting.distributed.model_copy(update=values))
