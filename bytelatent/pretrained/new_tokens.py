"""A stored model with rows for tokens that it has never seen."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bytelatent.core.shards import fill
from bytelatent.data.tokenizer_json import as_tokenizer_json
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.models.building import parameter_shapes
from bytelatent.pretrained.base import Pretrained, Reader


def with_new_tokens(stored: Pretrained, tokenizer: Tokenizer, vocab_size: int) -> Pretrained:
    """Each new row is the mean of the rows of the tokens that used to spell its text.

    Its logit is then the mean of theirs, so no new token starts as the likeliest. Rows that only
    pad the vocabulary get the mean of all.
    """
    old, spell = stored.tokenizer, as_tokenizer_json(tokenizer).id_to_token
    new_ids = range(old.vocab_size, tokenizer.vocab_size)
    pieces = {id_: old.encode(spell(id_) or "") for id_ in new_ids}

    shapes = parameter_shapes(stored.model)
    larger = parameter_shapes(stored.model.model_copy(update={"vocab_size": vocab_size + 1}))
    tables = {name: shape for name, shape in shapes.items() if larger[name] != shape}

    def read_grown(read: Reader, tensors: Mapping[str, Tensor]) -> None:
        read({name: tensor for name, tensor in tensors.items() if name not in tables})
        for name in sorted(tensors.keys() & tables):
            read({name: (table := torch.empty(tables[name]))})
            grown = _grown(table, vocab_size, pieces)
            fill({name: tensors[name]}, partial(_region, grown))

    return replace(
        stored,
        model=stored.model.model_copy(update={"vocab_size": vocab_size}),
        open_weights=lambda: partial(read_grown, stored.open_weights()),
    )


def _grown(table: Tensor, rows: int, pieces: Mapping[int, list[int]]) -> Tensor:
    """[old vocabulary, ...] -> [rows, ...]."""
    mean = table.mean(0)
    grown = torch.cat([table, mean.expand(rows - len(table), *mean.shape)])
    for token, spelling in pieces.items():
        grown[token] = table[spelling].mean(0) if spelling else mean
    return grown


def _region(table: Tensor, name: str, region: tuple[slice, ...]) -> Tensor:
    return table[region]
