"""A coarse model of a step's time, good only for putting layouts in order."""

from bytelatent.planning.setting import BYTES, Setting
from bytelatent.system.gpus import Gpu

_GPUS_IN_A_NODE = 8
_MATMUL_EFFICIENCY = 0.6
_HALF_SPEED_TOKENS = 256  # in a pass, at which launching kernels takes as long as running them
_RECOMPUTED_SHARE = {None: 0.0, "selective": 0.08, "full": 1 / 3}


def step_seconds(setting: Setting, gpu: Gpu) -> float:
    config, layout, model = setting.distributed, setting.layout, setting.model
    layers, batches = model.n_layers, setting.pipeline.microbatches
    again = sum(_RECOMPUTED_SHARE[config.recomputation_of(n)] for n in range(layers)) / layers
    rate = gpu.teraflops * 1e12 * _MATMUL_EFFICIENCY / (1 + _HALF_SPEED_TOKENS / setting.tokens)
    computing = setting.tokens * setting.anatomy.flops_per_token / layout.tensor / rate

    def seconds(size: float, ranks: int, stride: int) -> float:
        """To gather or scatter so many bytes among ranks that are `stride` apart."""
        speed = gpu.link_gb if ranks * stride <= _GPUS_IN_A_NODE else gpu.network_gb
        return size * (ranks - 1) / ranks / (speed * 1e9)

    heads = setting.tokens * setting.value_bytes * model.head_width / layout.tensor
    routed = setting.stream_bytes * layout.tensor * model.copies_of_tokens
    exchanging = layers * (
        8 * seconds(setting.stream_bytes * layout.tensor, layout.tensor, 1)
        + 4 * seconds(routed, layout.expert, layout.tensor)
        + 4 * seconds(heads * (model.n_heads + model.kv_heads), layout.ulysses, layout.tensor)
        + 6
        * seconds(
            heads * model.kv_heads * layout.ring, layout.ring, layout.ranks_per_pass // layout.ring
        )
    )
    passing = (computing + exchanging) * (1 + again) / layout.pipeline

    blocks, rest = setting.parameters_of(0)
    held, gradient = sum(blocks) + rest, BYTES[config.gradient_dtype]
    fetched = (held - setting.shard_of(0)) * layout.shards / max(1, layout.shards - 1)
    sharding = seconds(fetched * (2 * setting.value_bytes + gradient), layout.shards, layout.tensor)
    copying = seconds(
        2 * gradient * setting.shard_of(0), layout.copies, layout.shards * layout.tensor
    )
    if layout.pipeline == 1:  # FSDP works behind each pass
        return batches * max(passing, sharding) + copying
    bubble = (layout.pipeline - 1) * layout.pipeline / len(setting.pipeline.stages)
    return (batches + bubble) * passing + sharding + copying
