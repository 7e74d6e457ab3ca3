"""The weights that a run starts with."""

from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.shards import fill
from bytelatent.models.building import on_meta, parameter_shapes
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.models.initial_values import initial_values
from bytelatent.models.lora import nf4
from bytelatent.models.lora.adapters import targets_for
from bytelatent.models.lora.config import LoraConfig
from bytelatent.pretrained.adapters import Adapters
from bytelatent.pretrained.base import Pretrained, Reader


def random_weights(model: ModelConfig, seed: int) -> Reader:
    return partial(fill, source=initial_values(on_meta(model), seed))


def fill_from(
    model: Decoder, names: Collection[str], start: Pretrained, seed: int, lora: LoraConfig
) -> None:
    """What `start` lacks, such as adapters or a value head, gets its initial values."""
    if not names:
        return
    state, shapes = model.state_dict(), parameter_shapes(start.model)
    read, left = start.open_weights(), {name: state[name] for name in names}
    read({name: left.pop(name) for name in names if name in shapes})
    for owner in [
        name.removesuffix(".quantized.codes") for name in left if name.endswith(".codes")
    ]:
        read({f"{owner}.weight": (weight := torch.empty(shapes[f"{owner}.weight"]))})
        packed = {
            f"{owner}.quantized.{key}": t
            for key, t in nf4.quantize(weight, lora.block_size).items()
        }
        _copy({name: left.pop(name) for name in packed}, packed)
    fill(left, initial_values(model, seed))


def load_adapters(model: Decoder, adapters: Adapters, lora: LoraConfig) -> None:
    """They must have the same ranks and places as the model's."""
    if adapters.goes_beyond_lora_runs:
        raise UserError(
            f"lora.load={lora.load} adds tokens, or adapts the embedding or the head, which a "
            f"LoRA run cannot go on with. To start from the merged model, "
            f"set init_from={lora.load} and lora.load=null."
        )
    state = model.state_dict()
    theirs = dict(adapters.replaced)
    for name, change in adapters.low_rank.items():
        owner = name.removesuffix("weight")
        theirs |= {
            f"{owner}adapter.a": change.a,
            f"{owner}adapter.b": change.b * (change.scale / lora.scale),
        }
    targets = sorted(
        {each for name in adapters.low_rank for each in targets_for(name.removesuffix(".weight"))}
    )
    ranks = sorted({change.a.shape[-2] for change in adapters.low_rank.values()})
    mine = {name: tensor for name, tensor in state.items() if name in theirs or ".adapter." in name}
    fits = all(name in theirs and theirs[name].shape == t.shape for name, t in mine.items())
    if not (fits and set(targets) <= set(lora.targets) and all(map(lora.is_trained, theirs))):
        raise UserError(
            f"lora.load={lora.load} has rank {' and '.join(map(str, ranks))} on "
            f"[{','.join(targets)}], and trains {sorted(adapters.replaced) or 'nothing else'}. "
            "Set lora.rank, lora.targets and lora.trained to match, and init_from to its base."
        )
    _copy(mine, theirs)


def _copy(tensors: Mapping[str, Tensor], wholes: Mapping[str, Tensor]) -> None:
    fill(tensors, lambda name, region: wholes[name][region])
