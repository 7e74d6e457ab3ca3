"""The decoder as a block-diffusion model: it reads clean text causally, and a canvas both ways."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bytelatent.core.built_ins import NETWORKS
from bytelatent.core.masks import MaskSpec
from bytelatent.core.shards import compute_weight
from bytelatent.models.attention import KeysAndValues
from bytelatent.models.attention_context import AttentionContext
from bytelatent.models.caches.cache import Cache
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder, Result
from bytelatent.models.feed_forward import FeedForward, TokenInfo
from bytelatent.models.head import VocabularyHead
from bytelatent.models.initial_values import Constant
from bytelatent.models.layers import BareNorm, embedding_start, new_norm
from bytelatent.models.moe.routing import RoutingStatistics
from bytelatent.models.ops.kernels import Attend
from bytelatent.models.splits import TensorSplit


class CanvasEntry(nn.Module):
    """Turns a canvas's embeddings into the first block's input."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        diffusion = config.diffusion
        assert diffusion is not None

        def vector(is_wanted: bool) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(config.dim)) if is_wanted else None

        self.mask = vector(diffusion.corruption == "masked")
        self.offset = vector(diffusion.canvas_marker == "offset")
        self.norm = BareNorm(config) if diffusion.canvas_marker == "norm" else None
        self.initial = dict.fromkeys(("mask", "offset"), embedding_start(config))
        self.scale, self.split = config.embedding_scale, TensorSplit()
        self.conditioning: FeedForward | None = None
        if diffusion.self_conditioning:
            self.guess_norm = new_norm(config, config.dim)
            self.conditioning = FeedForward(config, config.ffn_width)
            self.conditioning.down.initial["weight"] = Constant(0.0)  # spares a pretrained model

    def forward(self, x: Tensor, is_masked: Tensor, guess: Tensor) -> Tensor:
        """`guess` [rows, length, dim] is the embedding that an earlier pass expected."""
        if self.mask is not None:
            is_masked = self.split.stream.own(is_masked, 1)[..., None]
            x = torch.where(is_masked, compute_weight(self.mask).to(x.dtype) * self.scale, x)
        if self.conditioning is not None:
            fed, _ = self.conditioning(self.guess_norm(guess.to(x.dtype) * self.scale))
            x = x + self.split.leave(fed)
        if self.norm is not None:
            return self.norm(x)
        assert self.offset is not None
        return x + compute_weight(self.offset).to(x.dtype) * self.scale


class _Pass(NamedTuple):
    stream: Tensor
    keys: Mapping[int, KeysAndValues]


@NETWORKS.register("denoiser")
class Denoiser(Decoder):
    """The id `vocab_size` stands for the mask."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.diffusion is not None
        self.diffusion, self.canvas = config.diffusion, CanvasEntry(config)
        for block in self.blocks.values() if config.diffusion.layer_scales else ():
            for name in ("clean_scale", "canvas_scale"):
                block.register_buffer(name, torch.empty(1))
                block.initial[name] = Constant(1.0)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        read: Callable[[VocabularyHead, Tensor], Result],
        *,
        conditioned: Tensor | None = None,
        guess: Tensor | None = None,
        cache: Cache | None = None,
        lengths: Tensor | None = None,
        row_seeds: Tensor | None = None,
        segment_ids: Tensor | None = None,
        branch_ids: Tensor | None = None,
        **pipeline: object,
    ) -> Any:
        """The tokens are clean text, unless the `cache` holds a canvas open for them.

        In training, each row ends in its canvas, and `conditioned` numbers the rows that are
        denoised twice. `lengths` is then of the clean text.
        """
        if conditioned is not None:
            return self._train(tokens, positions, read, conditioned, lengths, row_seeds)
        context = self.attention_context(MaskSpec(positions, segment_ids, branch_ids), cache)
        is_canvas = cache is not None and cache.has_open_block
        x = self._noisy(tokens, positions, guess) if is_canvas else self._embed(tokens, positions)
        return read(self._head(), self._hidden(self._through(x, context, is_canvas).stream))

    def _head(self) -> VocabularyHead:
        """Self-conditioning needs the embedding that a prediction expects."""
        return replace(super()._head(), embedding=compute_weight(self.embedding.weight))

    def _train(
        self,
        tokens: Tensor,
        positions: Tensor,
        read: Callable[[VocabularyHead, Tensor], Result],
        conditioned: Tensor,
        lengths: Tensor | None,
        row_seeds: Tensor | None,
    ) -> Result:
        """The clean text is encoded once, and both passes over the canvas attend to its keys."""
        start = tokens.shape[1] - self.diffusion.canvas_length
        clean, noisy = (tokens[:, :start], positions[:, :start]), tokens[:, start:]
        loads: dict[int, RoutingStatistics] = {}

        def hold(layer: int, x: Tensor, load: RoutingStatistics) -> Tensor:
            loads[layer] = load
            return x

        def observe(layer: int, x: Tensor, load: RoutingStatistics) -> Tensor:
            return self.observe_statistics(
                layer, x, RoutingStatistics(*map(add, loads[layer], load))
            )

        token_info = self._token_info(clean[0], lengths, row_seeds)
        context = self.attention_context(MaskSpec(clean[1]))
        encoded = self._through(self._embed(*clean), context, False, None, token_info, hold)
        guess = self._guess(noisy, positions, encoded.keys, conditioned)
        token_info = self._token_info(noisy, None, None if row_seeds is None else row_seeds + start)
        denoised = self._denoise(noisy, positions, encoded.keys, guess, token_info, observe)
        return read(self._head(), torch.cat([self._hidden(encoded.stream), denoised], 1))

    def _guess(
        self, noisy: Tensor, positions: Tensor, keys: Mapping[int, KeysAndValues], rows: Tensor
    ) -> Tensor | None:
        """Zeros for the other rows, whose first pass is therefore left out."""
        if not self.diffusion.self_conditioning or not (len(rows) or self.in_lockstep):
            return None
        # The compiler takes a size of 1 as a case of its own, so on a GPU a lone row gets company.
        fewest = min(len(noisy), 2) if noisy.is_cuda else 1
        run = torch.cat([rows, rows.new_zeros(max(0, fewest - len(rows)))])
        with torch.no_grad():
            own = {layer: (key[run], value[run]) for layer, (key, value) in keys.items()}
            hidden = self._denoise(noisy[run], positions[run], own, None)[: len(rows)]
        expected = self._head().expected_embeddings(hidden.flatten(0, 1)).view(hidden.shape)
        return expected.new_zeros(*noisy.shape, self.config.dim).index_copy(0, rows, expected)

    def _denoise(
        self,
        noisy: Tensor,
        positions: Tensor,
        keys: Mapping[int, KeysAndValues],
        guess: Tensor | None,
        *routing: Any,
    ) -> Tensor:
        """`positions` are of the clean text and the canvas."""
        start = positions.shape[1] - noisy.shape[1]
        places = torch.arange(positions.shape[1], device=positions.device)
        context = self.attention_context(
            MaskSpec(positions, open_block_start=start, part=(places[start:], places))
        )
        x = self._noisy(noisy, positions[:, start:], guess)
        return self._hidden(self._through(x, context, True, keys, *routing).stream)

    def _noisy(self, tokens: Tensor, positions: Tensor, guess: Tensor | None) -> Tensor:
        is_masked = tokens == self.vocab_size
        x = self._embed(tokens.masked_fill(is_masked, 0), positions)
        guess = x.new_zeros(*tokens.shape, self.config.dim) if guess is None else guess
        return self.canvas(x, is_masked, guess)

    def _through(
        self,
        x: Tensor,
        context: AttentionContext,
        is_canvas: bool,
        clean: Mapping[int, KeysAndValues] | None = None,
        token_info: TokenInfo | None = None,
        observe: Callable[[int, Tensor, RoutingStatistics], Tensor] = lambda layer, x, load: x,
    ) -> _Pass:
        keys = {}
        for layer, block in self.blocks.items():
            rotation, attend = context.of(layer)
            attend = attend if clean is None else _AfterCleanText(attend, *clean[layer])
            x, keys[layer], load = block(
                x, rotation, attend, None, token_info and token_info.at(layer)
            )
            x = x if load is None else observe(layer, x, load)
            if self.diffusion.layer_scales:
                x = x * block.get_buffer("canvas_scale" if is_canvas else "clean_scale").to(x.dtype)
        return _Pass(x, keys)


@dataclass(frozen=True)
class _AfterCleanText:
    """An `Attend` that puts the clean text's keys and values before the canvas's."""

    attend: Attend
    key: Tensor
    value: Tensor

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attend(query, torch.cat([self.key, key], 1), torch.cat([self.value, value], 1))
