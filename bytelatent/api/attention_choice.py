"""On a GPU, `model.attn_impl=auto` times the kernels on a pretraining run's own masks."""

import logging
from collections.abc import Sequence

import torch

from bytelatent.config.schema import RunConfig
from bytelatent.core.masks import MaskSpec
from bytelatent.core.precision import DTYPES
from bytelatent.models.config import AttentionBackend, ModelConfig
from bytelatent.models.fastest import time_kernels
from bytelatent.parallel.world import World

logger = logging.getLogger(__name__)

_TYPICAL_DOCUMENT = 1024


def choose_attention(
    config: RunConfig, model: ModelConfig, world: World
) -> dict[int | None, AttentionBackend]:
    """Collective. By window. Where it is empty, `kernels.lower` goes by its own rule."""
    is_free = model.attn_impl == "auto" and not config.distributed.deterministic
    is_timed = config.objective.reads == "text" and world.layout.context == 1
    has_plain_scores = not (
        model.attention_softcap or model.attention_dropout or model.positions == "alibi"
    )
    if not (world.device.type == "cuda" and is_free and is_timed and has_plain_scores):
        return {}
    # xformers' masks are objects that would have a compiled block compiled anew for each batch.
    others: list[AttentionBackend] = [] if config.distributed.compile else ["xformers"]
    names: list[AttentionBackend] = ["flex_attention", "cudnn", "flash", *others]
    return world.gather(fastest_by_window(config, model, world, names))[0]


def fastest_by_window(
    config: RunConfig, model: ModelConfig, world: World, names: Sequence[AttentionBackend]
) -> dict[int | None, AttentionBackend]:
    data, ranks, chosen = config.data, world.layout.tensor, {}
    places = torch.arange(data.seq_len, device=world.device).repeat(data.batch_size, 1)
    segments = places // _TYPICAL_DOCUMENT if data.doc_masking else None
    for window, own in {
        model.window_of(n): model.of_layer(n) for n in range(model.n_layers)
    }.items():
        heads = {"n_heads": own.n_heads // ranks, "n_kv_heads": own.kv_heads // ranks}
        own = own.model_copy(update=heads | {"head_dim": own.head_width})
        mask, dtype = (
            MaskSpec(places, segments, window=window),
            DTYPES[config.distributed.model_dtype],
        )
        if seconds := time_kernels(own, mask, dtype, names):
            chosen[window] = min(seconds, key=seconds.__getitem__)
            timings = ", ".join(f"{name} {1e3 * each:.2f} ms" for name, each in seconds.items())
            logger.info("Attention with window %s uses %s (%s).", window, chosen[window], timings)
    return chosen
