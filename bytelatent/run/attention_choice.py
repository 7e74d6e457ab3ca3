"""On a GPU, `model.attn_impl=auto` times the kernels on a pretraining run's own masks."""

import logging
from collections.abc import Mapping, Sequence

import torch

from bytelatent.config.schema import RunConfig
from bytelatent.core.masks import MaskSpec
from bytelatent.core.precision import DTYPES
from bytelatent.models.config import AttentionBackend, ModelConfig
from bytelatent.models.ops.fastest import choose_kernel, time_kernels
from bytelatent.parallel.device import device_name
from bytelatent.parallel.world import World
from bytelatent.system.compilers import compiles_for_gpu
from bytelatent.system.files import read_json, write_json
from bytelatent.system.run_folder import RunFolder

logger = logging.getLogger(__name__)

_TYPICAL_DOCUMENT = 1024
_WIDEST_CUDNN_HEAD = 128


def choose_attention(
    config: RunConfig, model: ModelConfig, world: World
) -> dict[int | None, AttentionBackend]:
    """Collective. By window. Where it is empty, `kernels.lower` goes by its own rule."""
    is_free = model.attn_impl == "auto" and not config.distributed.deterministic
    has_fixed_shapes = config.objective.reads == "text"
    has_a_choice = is_free and has_fixed_shapes and model.has_plain_scores
    if not (world.device.type == "cuda" and has_a_choice):
        return {}
    if world.layout.context > 1 or model.attention_dropout:  # neither of which the timing has
        return {} if config.data.doc_masking else {None: "cudnn"}
    # Every rank times, so that none waits long for another, and all take the first one's choice.
    with world.together():
        chosen = fastest_by_window(config, model, world)
    return world.gather(chosen)[0]


def fastest_by_window(
    config: RunConfig,
    model: ModelConfig,
    world: World,
    names: Sequence[AttentionBackend] | None = None,
) -> dict[int | None, AttentionBackend]:
    """Among `names`, in their order of preference, or else among all that suit each mask.

    The run folder remembers each choice with all that it depends on. A resume that changes none of
    that takes the same kernel without timing, and so rounds as the run did.
    """
    data, dtype = config.data, DTYPES[config.distributed.precision_on("cuda")]
    places = torch.arange(data.seq_len, device=world.device).repeat(data.batch_size, 1)
    segments = places // _TYPICAL_DOCUMENT if data.doc_masking else None
    known = _recorded(config)
    chosen: dict[int | None, AttentionBackend] = {}
    for window, layer in _layers_by_window(model, world).items():
        mask = MaskSpec(places, segments, window=window)
        rivals = names or _candidates(mask, layer, config)
        earlier = known.get(_case(config, layer, window, world))
        subject = f"Attention with a window of {window}" if window else "Attention"
        if earlier and earlier in rivals:
            chosen[window] = earlier
            logger.info("%s uses %s, as before.", subject, earlier)
        elif seconds := time_kernels(layer, mask, dtype, rivals):
            chosen[window] = choose_kernel(seconds)
            timings = ", ".join(f"{name} {1e3 * each:.2f} ms" for name, each in seconds.items())
            logger.info("%s uses %s (%s).", subject, chosen[window], timings)
    return chosen


def record_attention(
    config: RunConfig, model: ModelConfig, world: World, chosen: Mapping[int | None, str]
) -> None:
    """For the rank that holds the run folder."""
    cases = {
        _case(config, layer, window, world): chosen[window]
        for window, layer in _layers_by_window(model, world).items()
        if window in chosen
    }
    if cases:
        write_json(RunFolder.at(config.dump_dir).attention, _recorded(config) | cases)


def _recorded(config: RunConfig) -> dict[str, AttentionBackend]:
    record = RunFolder.at(config.dump_dir).attention
    return read_json(record) if record.exists() else {}


def _case(config: RunConfig, layer: ModelConfig, window: int | None, world: World) -> str:
    """All that a kernel's speed depends on."""
    data = config.data
    return (
        f"{device_name(world.device)}, torch {torch.__version__}, "
        f"{config.distributed.precision_on('cuda')}, {data.batch_size} rows of {data.seq_len}, "
        f"{layer.n_heads}/{layer.kv_heads} heads of {layer.head_width}, "
        f"window {window}, doc_masking {data.doc_masking}"
    )


def _layers_by_window(model: ModelConfig, world: World) -> dict[int | None, ModelConfig]:
    return {
        model.window_of(layer): _with_own_heads(model.of_layer(layer), world.layout.tensor)
        for layer in model.attention_layers
    }


def _with_own_heads(layer: ModelConfig, tensor_ranks: int) -> ModelConfig:
    return layer.model_copy(
        update={
            "n_heads": layer.n_heads // tensor_ranks,
            "n_kv_heads": layer.kv_heads // tensor_ranks,
            "head_dim": layer.head_width,
        }
    )


def _candidates(mask: MaskSpec, layer: ModelConfig, config: RunConfig) -> list[AttentionBackend]:
    """In the order of preference."""
    # xformers would split each compiled block in two, a cost that timing it alone does not show.
    xformers: list[AttentionBackend] = [] if config.distributed.compile else ["xformers"]
    flex: list[AttentionBackend] = ["flex_attention"] if compiles_for_gpu() else []
    if not mask.is_plain_causal:
        # These skip the blocks that a mask hides, while SDPA computes every score under one.
        return [*flex, *xformers, "cudnn", "flash"]
    if config.distributed.precision_on("cuda") == "bf16" and layer.head_width <= _WIDEST_CUDNN_HEAD:
        # The hand-written kernels are made for this case, so FlexAttention is not worth compiling.
        return ["cudnn", "flash", *xformers]
    return ["cudnn", "flash", *xformers, *flex]
