"""How a model is held for inference: by evaluations, by generation and by RL's rollouts."""

from typing import Literal

from pydantic import PositiveInt

from bytelatent.core.schema import Precision, Section


class InferenceConfig(Section):
    max_tokens: PositiveInt = 16384
    """Most tokens in a batch or its cache, prompts and continuations together."""
    dtype: Precision | Literal["auto"] = "auto"
    """Of the weights and the cache. auto is bf16 on a GPU and fp32 on a CPU."""
    tp_size: PositiveInt = 1
    """Ranks that split each matmul and the cache, and work on the same requests."""
    ep_size: PositiveInt = 1
    """Ranks that share out each layer's experts, and work on different requests."""
    fsdp_type: Literal["auto", "full_shard", "no_shard"] = "auto"
    """full_shard spreads the weights over the other ranks. auto does if a copy would not fit."""
