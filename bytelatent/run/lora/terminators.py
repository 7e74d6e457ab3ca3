"""Warns before a LoRA run that could never learn to end its replies.

A base model may not have seen the token with which a chat template ends a turn. That token's row of
the output matrix is then as it was made: zero, the mean of the rows, or the twin of other unused
rows. LoRA leaves that matrix alone, and no hidden state makes such a row the most likely.
"""

import logging

import torch
from torch import Tensor

from bytelatent.data.examples.plan import Plan
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.models.building import parameter_shapes
from bytelatent.models.lora.config import LoraConfig
from bytelatent.pretrained.base import Pretrained

logger = logging.getLogger(__name__)

_EXAMPLES_LOOKED_AT = 100  # of each source
_ROWS_AT_ONCE = 4096
# As a share of the median row's distance from the mean. Trained rows lie further apart.
_INDISTINCT = 0.05


def warn_of_frozen_terminators(
    start: Pretrained, lora: LoraConfig, plan: Plan, tokenizer: Tokenizer
) -> None:
    """`start` is the model that the run begins with."""
    if lora.rank is None:
        return
    shapes = parameter_shapes(start.model)
    is_tied = "output.weight" not in shapes
    name = "embedding.weight" if is_tied else "output.weight"
    terminators = _taught_terminators(plan, tokenizer)
    if lora.is_trained(name) or name not in shapes or not terminators:
        return
    weight = torch.empty(shapes[name], dtype=torch.bfloat16)  # [vocabulary, dim]
    start.open_weights()({name: weight})
    for token in untrained_rows(weight, terminators):
        logger.warning(
            "Replies end with %s, whose row of the output matrix %s has never trained. LoRA keeps "
            "it frozen, so the model cannot learn to stop. Set 'lora.trained=[%s]'.",
            tokenizer.specials.get(token, f"token {token}"),
            start.origin,
            "embedding" if is_tied else "embedding,output",
        )


def untrained_rows(weight: Tensor, tokens: list[int]) -> list[int]:
    """Those of the tokens whose row is about zero, the mean, or another token's."""
    chunks = weight.split(_ROWS_AT_ONCE)
    mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / len(weight)

    def distances_from(point: Tensor) -> Tensor:  # [vocabulary]
        return torch.cat([(chunk.float() - point).norm(dim=1) for chunk in chunks])

    from_mean = distances_from(mean)
    untrained = []
    for token in tokens:
        row = weight[token].float()
        from_others = distances_from(row)
        from_others[token] = torch.inf
        nearest = min(row.norm().item(), from_mean[token].item(), from_others.min().item())
        if nearest <= _INDISTINCT * from_mean.median():
            untrained.append(token)
    return untrained


def _taught_terminators(plan: Plan, tokenizer: Tokenizer) -> list[int]:
    targets: set[int] = set()
    for examples in plan.sources.values():
        for number in examples.numbers[:_EXAMPLES_LOOKED_AT]:
            targets.update(examples.store[number].cells["target"].tolist())
    return sorted(targets.intersection(tokenizer.end_ids))
