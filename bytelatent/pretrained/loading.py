"""Loads a stored model for inference: whole on each rank, or sharded among them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from bytelatent.core.errors import UserError
from bytelatent.core.precision import DTYPES
from bytelatent.core.roles import VECTOR, parameter_roles
from bytelatent.generation.config import GeneratorConfig
from bytelatent.generation.text_model import TextModel
from bytelatent.models.building import on_meta
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.parallel.device import free_memory_bytes
from bytelatent.parallel.layout import Layout
from bytelatent.parallel.passes import parallelize_for_inference
from bytelatent.parallel.world import World
from bytelatent.pretrained.base import Pretrained
from bytelatent.system.host import keep_freed_memory

logger = logging.getLogger(__name__)

_MOST_OF_FREE_MEMORY = 0.6  # the rest is for the cache and the activations


def lay_out(stored: Pretrained, config: GeneratorConfig, world: World) -> World:
    """Collective. The same ranks, as they will hold the model."""
    config.check_layout(stored.model, world.size)
    data, is_sharded = world.size // config.tp_size, config.fsdp_type == "full_shard"
    if config.fsdp_type == "auto" and data > 1:
        roles = parameter_roles(model := on_meta(stored.model))
        held = sum(
            tensor.numel() / (config.ep_size if roles.get(name, VECTOR).is_stack else 1)
            for name, tensor in model.state_dict().items()
        )
        size = held / config.tp_size
        room = _MOST_OF_FREE_MEMORY * min(world.gather(free_memory_bytes(world.device)))
        is_sharded = size * _dtype(config, world).itemsize > room
    copies = 1 if is_sharded else data
    return world.laid_out(
        Layout(data=data, tensor=config.tp_size, copies=copies, expert=config.ep_size)
    )


def load_decoder(stored: Pretrained, config: GeneratorConfig, world: World) -> Decoder:
    """`world` is as `lay_out` returns it."""
    with world.together():
        stored = _with_drafts(stored, config.draft_tokens, world)
        model = _with_context(stored.model, config.max_seqlen)
        read = stored.open_weights()
    # The kernel that training asked for may not run on this device.
    kernel = "auto" if world.device.type == "cuda" else "sdpa"
    decoder = on_meta(model.model_copy(update={"attn_impl": kernel}))
    for parameter in decoder.eval().requires_grad_(False).parameters():  # buffers stay in fp32
        parameter.data = parameter.to(_dtype(config, world))
    parallelize_for_inference(decoder, world)
    with world.together():
        read(decoder.state_dict())
    if world.layout.shards > 1 and stored.model.is_sparse:
        # FSDP cannot make its buffers for stacks of matrices in inference mode.
        with torch.no_grad():
            _empty_pass(decoder)
    if world.device.type == "cpu":
        keep_freed_memory()
    return decoder


def _with_drafts(stored: Pretrained, asked: int | None, world: World) -> Pretrained:
    """Ranks that share weights must all run the same blocks, so none of them drafts."""
    if asked is None:
        return stored.with_mtp(0 if world.layout.shares_weights else stored.model.mtp.depth)
    if asked and world.layout.shares_weights:
        raise UserError("draft_tokens needs fsdp_type=no_shard and ep_size=1. Leave it out.")
    stored = stored.with_mtp(asked)
    if (found := stored.model.mtp.depth) < asked:
        raise UserError(
            f"draft_tokens={asked}, and {stored.origin} predicts {found} further token(s). "
            "Lower it, or train with model.mtp.depth."
        )
    return stored


def _with_context(model: ModelConfig, length: int | None) -> ModelConfig:
    if length is None or length == model.context_length:
        return model
    if model.positions == "learned":
        raise UserError(
            f"This model has learned {model.context_length} positions. Leave out max_seqlen."
        )
    if length > model.context_length and model.attention_layers:
        logger.warning(
            "This model attends, and was made for %d tokens. Past them, expect worse text.",
            model.context_length,
        )
    return model.model_copy(update={"max_seqlen": length})


def _empty_pass(decoder: Decoder) -> None:
    token = torch.zeros(1, 1, dtype=torch.int64, device=decoder.device)
    decoder(token, token, lambda head, hidden: hidden)


def _dtype(config: GeneratorConfig, world: World) -> torch.dtype:
    default = torch.bfloat16 if world.device.type == "cuda" else torch.float32
    return default if config.dtype == "auto" else DTYPES[config.dtype]


def with_text(decoder: Decoder, stored: Pretrained, config: GeneratorConfig) -> TextModel:
    data = stored.manifest.config["data"] if stored.manifest else {}
    reading = {
        key: data[key] for key in data.keys() & {"add_eos", "enable_thinking", "prompts_as_chat"}
    }
    reading["reward_token"] = stored.reward_token
    return TextModel(
        decoder, stored.tokenizer, stored.add_bos, stored.start_id, config.max_tokens, reading
    )


def load_text_model(stored: Pretrained, config: GeneratorConfig, world: World) -> TextModel:
    with world.together():
        _ = stored.tokenizer  # a missing one fails before the weights are fetched
    return with_text(load_decoder(stored, config, world), stored, config)


@contextmanager
def working_apart(
    decoder: Decoder, world: World, idle: Callable[[], object] | None = None
) -> Iterator[None]:
    """Within it, data ranks may run any number of forward passes, and may raise a `UserError`.

    Shards and split experts need all ranks at once, so one that is done runs empty passes, or
    calls `idle` for them.
    """
    if not world.layout.shares_weights:
        with world.together():
            yield
        return

    def is_anyone_busy(am_i: bool) -> bool:
        return world.sum_numbers({"busy": am_i})["busy"] > 0

    def announce(*call: object) -> None:
        is_anyone_busy(True)

    def help_the_others() -> None:
        while is_anyone_busy(False):
            with torch.inference_mode():
                (idle or partial(_empty_pass, decoder))()

    with world.together():
        try:
            with decoder.register_forward_pre_hook(announce, prepend=True):
                yield
        except UserError:
            help_the_others()
            raise
        help_the_others()
