"""Whether so many ranks can split a model along an axis. `key` is where the config has them."""

import math

from bytelatent.core.built_ins import PARTS
from bytelatent.core.errors import UserError
from bytelatent.models.config import ModelConfig


def check_mixers_allow(model: ModelConfig, axis: str, ranks: int, key: str) -> None:
    """`axis` is tensor, pipeline, context or expert."""
    for name in model.own_mixers if ranks > 1 else ():
        if axis not in PARTS.find(name, "model.mixers").parallel_axes:
            raise UserError(
                f"{key}={ranks}: the mixer {name} does not support {axis} parallelism. "
                f'Set it to 1, or add "{axis}" to the parallel_axes of a Mixer.'
            )


def check_mixers_divide(model: ModelConfig, ranks: int, key: str) -> None:
    """For tensor and context ranks together, which share out a recurrent layer's heads."""
    for name, options in model.mixer_options.items():
        for option, size in options.divided.items():
            if size % ranks:
                raise UserError(
                    f"{key}={ranks} does not divide model.part_options.{name}.{option}={size}. "
                    "Change one of them."
                )


def check_tensor_split(model: ModelConfig, ranks: int, key: str) -> None:
    check_mixers_allow(model, "tensor", ranks, key)
    check_mixers_divide(model, ranks, key)
    if ranks > 1 and (model.attention_part or model.feed_forward_part):
        raise UserError(f"{key}={ranks} cannot split a part of your own. Set it to 1.")
    kinds = [model.of_layer(layer) for layer in model.attention_layers]
    kinds += model.network.trained_stacks(model)
    heads = math.gcd(*(kind.kv_heads for kind in kinds))
    if heads % ranks:
        fitting = ", ".join(str(n) for n in range(1, heads + 1) if not heads % n)
        raise UserError(
            f"{key}={ranks} does not divide the model's {heads} key and value heads. "
            f"These do: {fitting}."
        )
    for size in filter(None, (*model.hidden_widths, model.vocab_size)):
        if -(-size // ranks) * (ranks - 1) >= size:
            raise UserError(f"{key}={ranks} leaves a rank nothing of a width of {size}.")


def check_expert_split(model: ModelConfig, ranks: int, holders: int, key: str) -> None:
    """`holders` are the ranks among which the groups of `ranks` form."""
    check_mixers_allow(model, "expert", ranks, key)
    experts = model.moe.n_experts if model.moe else 1
    if ranks > 1 and not model.moe:
        raise UserError(f"{key}={ranks} splits experts, and the model has none. Set it to 1.")
    if experts % ranks or holders % ranks:
        fitting = [n for n in range(1, experts + 1) if not experts % n and not holders % n]
        raise UserError(
            f"{key}={ranks} must divide both the model's {experts} experts and the {holders} "
            f"rank(s) that share out the data. These do: {', '.join(map(str, fitting))}."
        )
