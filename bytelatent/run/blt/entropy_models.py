"""Entropy models, wherever they are stored."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from bytelatent.core.errors import UserError
from bytelatent.models.blt.config import EntropyConfig
from bytelatent.models.config import ModelConfig, dotted
from bytelatent.pretrained.base import Pretrained, Reader
from bytelatent.pretrained.locate import locate

if TYPE_CHECKING:
    from torch import Tensor

PREFIX = "entropy."  # of its tensors within a BLT


def locate_entropy_model(path: str) -> Pretrained:
    """A byte model, or a BLT that has one."""
    stored = locate(path)
    if stored.model.blt:
        return entropy_model_in(stored)
    if stored.tokenizer_config and not stored.tokenizer.reads_bytes:
        raise UserError(
            f"{path} does not read bytes. +experiment=blt_entropy trains one that does."
        )
    return stored


def entropy_model_in(blt: Pretrained) -> Pretrained:
    if not (blt.model.blt and blt.model.blt.patcher.needs_entropies):
        raise UserError(f"{blt.origin} has no entropy model. +experiment=blt_entropy trains one.")

    def open_weights() -> Reader:
        read = blt.open_weights()

        def read_within(tensors: Mapping[str, "Tensor"]) -> None:
            read({PREFIX + name: tensor for name, tensor in tensors.items()})

        return read_within

    return replace(blt, model=blt.model.of_stack("entropy"), open_weights=open_weights)


def with_sizes_of(entropy: Pretrained, model: ModelConfig) -> ModelConfig:
    """`model` is a BLT that is to hold the entropy model."""
    assert model.blt is not None
    theirs = entropy.model.architecture()
    sizes = EntropyConfig(**{key: theirs[key] for key in EntropyConfig.model_fields})
    model = model.model_copy(update={"blt": model.blt.model_copy(update={"entropy": sizes})})
    ours = dotted(model.of_stack("entropy").architecture())
    if others := [
        f"model.{k}={v} (not {ours.get(k)})" for k, v in dotted(theirs).items() if ours.get(k) != v
    ]:
        raise UserError(
            f"An entropy model is a plain Llama of the BLT's vocabulary, and {entropy.origin} has "
            f"{', '.join(others[:4])}. +experiment=blt_entropy trains one."
        )
    return model
