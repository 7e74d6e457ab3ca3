"""Our three scans by the Triton kernels of https://github.com/fla-org/flash-linear-attention.

They serve training, so they take no state and return none. The kernels could be told where the
documents start, but they would read that on the host, and so wait for the GPU in every layer.
Instead a document's first token decays the state so far that fp32 keeps nothing of it.
"""

import torch
from torch import Tensor

_LOG_DECAY_AT_A_START = -30.0


def _forgetting_at(starts: Tensor, log_decay: Tensor) -> Tensor:
    return log_decay.masked_fill(starts[..., None], _LOG_DECAY_AT_A_START)


def _for_each_head(x: Tensor, value: Tensor) -> Tensor:
    return x.repeat_interleave(value.shape[2] // x.shape[2], dim=2)


@torch.compiler.disable
def delta_rule_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    starts: Tensor,
    state: None = None,
) -> tuple[Tensor, None]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    query, key = _for_each_head(query, value), _for_each_head(key, value)
    log_decay = _forgetting_at(starts, log_decay)
    output, _ = chunk_gated_delta_rule(query, key, value, g=log_decay, beta=strength, scale=1.0)
    return output, None


@torch.compiler.disable
def state_space_scan(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, starts: Tensor, state: None = None
) -> tuple[Tensor, None]:
    from fla.ops.simple_gla import chunk_simple_gla

    query, key = _for_each_head(query, value), _for_each_head(key, value)
    output, _ = chunk_simple_gla(query, key, value, g=_forgetting_at(starts, log_decay), scale=1.0)
    return output, None


@torch.compiler.disable
def channel_scan(
    kept: Tensor, written: Tensor, starts: Tensor, state: None = None
) -> tuple[Tensor, None]:
    from fla.ops.hgrn import fused_recurrent_hgrn

    log_kept = kept.clamp(min=torch.finfo(kept.dtype).tiny).log()
    states, _ = fused_recurrent_hgrn(written, _forgetting_at(starts, log_kept))
    return states, None
