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
from bytelatent.models.caches.cache import KVCache
from bytelatent.models.config import SECTIONS, ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.models.initial_values import initial_values
from bytelatent.models.mtp.config import MtpConfig
from bytelatent.models.stage import Stage

logger = logging.getLogger(__name__)

# Longer than the usual chunk of 64 in a scan, and with cuts that lie on no chunk's edge.
_ROWS, _LENGTH, _CUT, _STEPS = 3, 80, 37, 6
_VOCABULARY = 64
# Of hidden states whose root mean square is 1. Rounding in fp32 stays far below this.
_TOLERANCE = 5e-4

_LEAK = "it leaks across a document's start. Its output changes with the document before"
_FORGET = "Where `starts` is true, all before must be forgotten."


def check_own_parts(config: ModelConfig, device: torch.device) -> None:
    for name in config.own_mixers:
        if fault := _find_fault(name, _small(config), name, device):
            raise UserError(fault)
    # The first release trained with these two kinds whatever they did, so they are not refused.
    for key in ("attention_part", "feed_forward_part"):
        if (name := getattr(config, key)) is None:
            continue
        try:
            mixer = "attention" if key == "attention_part" else None
            fault = _find_fault(name, _small(config, **{key: name}), mixer, device)
        except UserError:
            raise
        except Exception as error:  # A user's own code can raise anything.
            fault = f"The part {name} cannot take its self-check: {error!r}"
        if fault:
            logger.warning("%s", fault)


def _small(config: ModelConfig, **part: object) -> ModelConfig:
    """A plain decoder of the run's own width and depth, which a part may count on."""
    others = {*SECTIONS, "kv_share_factor", "rope_scaling"} - {"mla"}
    settings: dict[str, object] = dict.fromkeys((*others, "attention_part", "feed_forward_part"))
    settings |= {"vocab_size": _VOCABULARY, "max_seqlen": max(_LENGTH, config.context_length)}
    settings |= {"attn_impl": "sdpa", "mtp": MtpConfig()}
    if "feed_forward_part" not in part:
        settings["ffn_dim"] = _VOCABULARY
    return config.model_copy(update=settings | part)


def _find_fault(
    name: str, config: ModelConfig, mixer: str | None, device: torch.device
) -> str | None:
    """Tries the first and the last of the layers that have this `mixer`, or of all."""
    layers = [n for n in range(config.n_layers) if mixer in (None, config.mixer_of(n))]
    # TF32 would round more than the tolerance allows.
    with torch.no_grad(), seeded(0, device), torch.backends.cudnn.flags(True, allow_tf32=False):
        for layer in sorted({layers[0], layers[-1]}):
            if fault := next(_OneBlock(config, layer, device).faults(), None):
                return f"The part {name} fails its self-check: {fault}"
    return None


class _OneBlock:
    """A decoder that has only one of its blocks, and random tokens for it."""

    def __init__(self, config: ModelConfig, layer: int, device: torch.device) -> None:
        self._stage = Stage(range(layer, layer + 1))
        with torch.device("meta"):
            self._model = Decoder(config)
        self._model.keep([self._stage])
        self._model.to_empty(device=device).eval()
        self._tokens = torch.randint(_VOCABULARY, (_ROWS, _LENGTH), device=device)
        self._places = torch.arange(_LENGTH, device=device).expand_as(self._tokens)
        self._is_early = self._places < _CUT

        # A first value of zero or of the identity hides a fault until training moves it.
        self._fill(noise=0.1)
        if not self._hidden(self._tokens).isfinite().all():  # Some parameter has a range.
            self._fill(noise=0.0)

    def faults(self) -> Iterator[str]:
        expected = self._hidden(self._tokens)
        if not expected.isfinite().all():
            yield "its output is not finite."
        yield from self._leaks()
        alone = self._hidden(self._tokens[:, _CUT:], self._places[:, :-_CUT])
        if gap := _gap(self._hidden_of_two_documents(self._tokens)[:, _CUT:], alone):
            yield f"{_LEAK}, {gap}. {_FORGET}"
        yield from self._faults_in_generation(expected)
        self._model.train()
        yield from (f"in training mode, {fault}" for fault in self._leaks())

    def _leaks(self) -> Iterator[str]:
        """Changes some tokens, and looks at outputs that must not know of them."""
        tokens, is_early = self._tokens, self._is_early
        others = (tokens + 1) % _VOCABULARY
        expected = self._hidden(tokens)

        found = self._hidden(tokens.where(is_early, others))
        if gap := _gap(found[is_early], expected[is_early]):
            yield f"it is not causal. Later tokens change the output at earlier ones, {gap}."

        found = self._hidden(torch.cat([others[:1], tokens[1:]]))
        if gap := _gap(found[1:], expected[1:]):
            yield f"it mixes rows. A row's output changes with the other rows of its batch, {gap}."

        expected = self._hidden_of_two_documents(tokens)
        found = self._hidden_of_two_documents(others.where(is_early, tokens))
        if gap := _gap(found[~is_early], expected[~is_early]):
            yield f"{_LEAK}, {gap}. {_FORGET}"

    def _faults_in_generation(self, expected: Tensor) -> Iterator[str]:
        cache = KVCache(torch.zeros_like(self._tokens[:, 0]), _LENGTH)
        # A prompt of one token is shorter than any window that a convolution may keep.
        spans = [(0, 1), (1, 2), (2, _CUT), *((at, at + 1) for at in range(_CUT, _CUT + _STEPS))]
        for start, stop in spans:
            positions = cache.advance(stop - start)
            found = self._hidden(self._tokens[:, start:stop], positions, cache=cache)
            for leaf in tree_leaves(cache.states):
                has_rows_first = isinstance(leaf, Tensor) and leaf.shape[:1] == (_ROWS,)
                if leaf is not None and not has_rows_first:
                    yield "its state must be made of tensors that have the rows first."
            if gap := _gap(found, expected[:, start:stop]):
                yield (
                    f"step by step differs from all at once, {gap} at token {start}. Generation "
                    "with a cache would be wrong. The state must carry all that later tokens need."
                )

    def _fill(self, noise: float) -> None:
        fill(self._model.state_dict(), initial_values(self._model, seed=0))
        for parameter in self._model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=noise * parameter.shape[-1] ** -0.5)

    def _hidden_of_two_documents(self, tokens: Tensor) -> Tensor:
        positions = self._places.where(self._is_early, self._places - _CUT)
        return self._hidden(tokens, positions, segment_ids=self._is_early.long())

    def _hidden(self, tokens: Tensor, positions: Tensor | None = None, **inputs: object) -> Tensor:
        """[rows, length, dim]. Any dropout draws the same masks each time."""
        positions = self._places if positions is None else positions
        with seeded(0, tokens.device):
            return self._model(tokens, positions, _hidden_states, stage=self._stage, **inputs)


def _hidden_states(head: object, hidden: Tensor) -> Tensor:
    return hidden


def _gap(found: Tensor, expected: Tensor) -> str | None:
    largest = float((found - expected).abs().max())
    return None if largest <= _TOLERANCE else f"by up to {largest:.2g}"
