"""Reads Lingua's consolidated.pth."""

import pickle
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.shards import Region, fill
from bytelatent.models.building import parameter_shapes
from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.base import Reader
from bytelatent.pretrained.hf.weights import paired_rows

THEIR_WORDS = {
    "embedding": "tok_embeddings",
    "feed_forward_norm": "ffn_norm",
    "query": "wq",
    "key": "wk",
    "value": "wv",
    "out": "wo",
    "gate": "w1",
    "down": "w2",
    "up": "w3",
}
# Under weight_tying, Lingua saves the embedding a second time, under one of these names.
_TIED_HEADS = ("output.tied_module.weight", "output.weight")


def open_weights(path: Path, config: ModelConfig) -> Reader:
    tensors, stored = {}, _load(path)
    for name, shape in parameter_shapes(config).items():
        theirs = ".".join(THEIR_WORDS.get(word, word) for word in name.split("."))
        tensors[name] = tensor = stored.pop(theirs, None)
        if not isinstance(tensor, Tensor) or tensor.shape != shape:
            raise UserError(
                f"{path} has no tensor {theirs} of the shape {list(shape)}, "
                "which its params.json calls for."
            )
    embedding = tensors["embedding.weight"]
    for name in _TIED_HEADS:
        head = stored.get(name)
        if isinstance(head, Tensor) and embedding is not None and torch.equal(head, embedding):
            del stored[name]
    if spare := sorted(name for name in stored if str(name).endswith((".weight", ".bias"))):
        raise UserError(
            f"{path} has tensors that its params.json has no place for: {', '.join(spare[:4])}. "
            "Check that the files belong together."
        )

    def region_of(name: str, region: Region) -> Tensor:
        tensor = tensors[name]
        assert tensor is not None
        if not name.endswith((".query.weight", ".key.weight")):
            return tensor[region]
        rows = paired_rows(len(tensor), config.head_width)
        return tensor[rows[region[0]], region[1]]

    return partial(fill, source=region_of)


def _load(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds more than tensors, so loading it could run code. "
            "Save its model's tensors on their own, where you trust the file."
        ) from None
    except (RuntimeError, OSError, ValueError, EOFError):
        raise UserError(f"{path} is cut short or is not a torch file. Copy it again.") from None
    return content.get("model", content) if isinstance(content, dict) else {}
