"""Tries a registered part in a decoder of one block, before a run spends anything on it.

A part that sees the future, or another document, trains well and is still wrong.
"""

import logging
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bytelatent.core.errors import UserError
from bytelatent.core.randomness import seeded
from bytelatent.core.shards import fill
from bytelatent.models.cache import KVCache
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.models.initial_values import initial_values

logger = logging.getLogger(__name__)

# Longer than the usual chunk of 64 in a scan, and with cuts that lie on no chunk's edge.
_LENGTH, _CUT, _STEPS = 80, 37, 6
_VOCABULARY = 64
# Of hidden states whose root mean square is 1. Rounding in fp32 stays far below this.
_TOLERANCE = 5e-4


def check_own_parts(config: ModelConfig, device: torch.device) -> None:
    for name in dict.fromkeys(config.own_mixers):
        if fault := _find_fault(_one_block(config, mixers=[name]), name, device):
            raise UserError(fault)
    # The first release trained with these two kinds whatever they did, so they are not refused.
    for key in ("attention_part", "feed_forward_part"):
        if (name := getattr(config, key)) is None:
            continue
        try:
            fault = _find_fault(_one_block(config, **{key: name}), name, device)
        except UserError:
            raise
        except Exception as error:  # A user's own code can raise anything.
            fault = f"The part {name} cannot take its self-check: {error!r}"
        if fault:
            logger.warning("%s", fault)


def _one_block(config: ModelConfig, **part: object) -> ModelConfig:
    """A dense one at the run's own width, which a part's options may count on."""
    others = ("moe", "blt", "diffusion", "full_layers", "kv_share_factor", "rope_scaling")
    settings: dict[str, object] = dict.fromkeys((*others, "attention_part", "feed_forward_part"))
    settings |= {"n_layers": 1, "mixers": ["attention"], "attn_impl": "sdpa"}
    settings |= {"vocab_size": _VOCABULARY, "max_seqlen": max(_LENGTH, config.context_length)}
    if "feed_forward_part" not in part:
        settings["ffn_dim"] = _VOCABULARY
    return config.model_copy(update=settings | part)


def _find_fault(config: ModelConfig, name: str, device: torch.device) -> str | None:
    # TF32 would round more than the tolerance allows.
    with torch.no_grad(), seeded(0, device), torch.backends.cudnn.flags(True, allow_tf32=False):
        model = _random_model(config, device)
        fault = next(_faults(model), None)
    return fault and f"The part {name} fails its self-check: {fault}"


def _random_model(config: ModelConfig, device: torch.device) -> Decoder:
    with torch.device("meta"):
        model = Decoder(config)
    model.to_empty(device=device).eval()
    fill(model.state_dict(), initial_values(model, seed=0))
    for parameter in model.parameters():
        if not parameter.any():  # An output layer that starts at zero would hide every fault.
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
    return model


def _faults(model: Decoder) -> Iterator[str]:
    tokens = torch.randint(_VOCABULARY, (3, _LENGTH), device=model.device)
    others = (tokens + 1) % _VOCABULARY
    places = torch.arange(_LENGTH, device=model.device).expand_as(tokens)
    is_early = places < _CUT
    expected = _hidden(model, tokens, places)
    if not expected.isfinite().all():
        yield "its output is not finite."

    with_other_future = _hidden(model, tokens.where(is_early, others), places)
    if gap := _gap(with_other_future[is_early], expected[is_early]):
        yield f"it is not causal. Later tokens change the output at earlier ones, {gap}."

    if gap := _gap(_hidden(model, tokens[1:], places[1:]), expected[1:]):
        yield f"it mixes rows. A row's output changes with the other rows of its batch, {gap}."

    positions = places.where(is_early, places - _CUT)
    packed = _hidden(model, tokens, positions, segment_ids=is_early.long())
    alone = _hidden(model, tokens[:, _CUT:], positions[:, _CUT:])
    if gap := _gap(packed[:, _CUT:], alone):
        yield (
            f"it leaks across a document's start. A document's output changes with the one before "
            f"it in its row, {gap}. Where `starts` is true, all before must be forgotten."
        )

    yield from _faults_in_generation(model, tokens, expected)


def _faults_in_generation(model: Decoder, tokens: Tensor, expected: Tensor) -> Iterator[str]:
    cache = KVCache(torch.zeros(len(tokens), dtype=torch.int64, device=model.device), _LENGTH)
    # A prompt of one token is shorter than any window that a convolution may keep.
    spans = [(0, 1), (1, 2), (2, _CUT), *((at, at + 1) for at in range(_CUT, _CUT + _STEPS))]
    for start, stop in spans:
        found = _hidden(model, tokens[:, start:stop], cache.advance(stop - start), cache=cache)
        for leaf in tree_leaves(cache.states):
            if leaf is not None and not (isinstance(leaf, Tensor) and leaf.shape[:1] == (3,)):
                yield "its state must be made of tensors that have the rows first."
        if gap := _gap(found, expected[:, start:stop]):
            yield (
                f"step by step differs from all at once, {gap} at token {start}. Generation with a "
                "cache would be wrong. The state must carry all that later tokens need."
            )
            return


def _hidden(model: Decoder, tokens: Tensor, positions: Tensor, **inputs: object) -> Tensor:
    return model(tokens, positions, lambda head, hidden: hidden, **inputs)


def _gap(found: Tensor, expected: Tensor) -> str | None:
    largest = float((found - expected).abs().max())
    return None if largest <= _TOLERANCE else f"by up to {largest:.2g}"
