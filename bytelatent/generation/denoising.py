"""Generation by block diffusion: one canvas after another, each denoised against a cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bytelatent.core.built_ins import DECODINGS
from bytelatent.core.seeds import derive_seed
from bytelatent.core.transfers import to_device
from bytelatent.generation.compiled import compiled_steps
from bytelatent.generation.config import Sampling
from bytelatent.generation.padded import in_batches, read_prompts
from bytelatent.generation.rows import Watch
from bytelatent.models.caches.cache import StackCache
from bytelatent.models.diffusion.denoiser import Denoiser
from bytelatent.models.head import VocabularyHead


class _Prediction(NamedTuple):
    """Of each place of each canvas."""

    likeliest: Tensor
    sampled: Tensor
    entropy: Tensor
    embedding: Tensor


@DECODINGS.register("denoising")
@in_batches
@torch.inference_mode()
def denoise(
    model: Denoiser,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    is_finished: Callable[[int], bool],
    vocab_size: int | None = None,
    watch: Watch | None = None,
) -> Iterator[dict[int, int]]:
    """As `decode`, but a whole canvas is settled before its first token is yielded."""
    size, left = model.diffusion.canvas_length, sampling.max_new_tokens
    vocab_size = vocab_size or model.vocab_size
    going = list(range(len(prompts)))
    with compiled_steps(model):
        _, cache = read_prompts(model, [list(each) for each in prompts], -(-left // size) * size)
        assert isinstance(cache, StackCache)
        for number in count():
            positions = cache.advance(size, is_open_block=True)
            streams = [np.random.default_rng(derive_seed(seeds[row], number)) for row in going]
            canvas = _Canvas(model, cache, positions, sampling, streams, vocab_size)
            for tokens, is_accepted, is_open in canvas.passes():
                if watch is not None:
                    _show(watch, going, tokens, is_accepted, is_open)

            places = dict(enumerate(going))
            for column in tokens.T[:left].tolist():
                yield {row: column[place] for place, row in places.items()}
                places = {place: row for place, row in places.items() if not is_finished(row)}
                if not places:
                    return
            left -= size
            if left <= 0:
                return
            going, kept = list(places.values()), to_device(torch.tensor(list(places)), model.device)
            cache.keep(list(places))
            cache.close_block()
            model(tokens[kept], positions[kept], lambda head, hidden: None, cache=cache)


def _show(
    watch: Watch, rows: Sequence[int], tokens: Tensor, is_accepted: Tensor, is_open: Tensor
) -> None:
    for row, canvas, kept, counts in zip(
        rows, tokens.tolist(), is_accepted.tolist(), is_open.tolist(), strict=True
    ):
        if counts:
            watch(row, canvas, kept)


@dataclass(frozen=True)
class _Canvas:
    model: Denoiser
    cache: StackCache
    positions: Tensor
    sampling: Sampling
    streams: Sequence[np.random.Generator]
    """One for each row, so that batching changes no sample."""
    vocab_size: int

    def passes(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each row's best canvas so far, its accepted places, and whether the pass counted."""
        settings, is_masked = self.sampling.denoising, self.model.diffusion.corruption == "masked"
        canvas, guess = self._noise(), None
        best = torch.full_like(canvas, -1)
        is_open = torch.ones_like(canvas[:, 0], dtype=torch.bool)
        for left in range(settings.steps, 0, -1):
            temperature = self.sampling.temperature or settings.temperature(left)
            predict = partial(self._predict, temperature=temperature)
            likeliest, sampled, entropy, guess = self.model(
                canvas, self.positions, predict, cache=self.cache, guess=guess
            )
            if is_masked:  # such a model has learned nothing about the places that it is shown
                is_shown = canvas != self.model.vocab_size
                likeliest, sampled = (canvas.where(is_shown, x) for x in (likeliest, sampled))
                entropy = entropy.masked_fill(is_shown, 0)
            is_accepted = accepted(entropy, settings.entropy_bound)
            is_done = (likeliest == best).all(1) & (entropy.mean(1) < settings.stop_entropy)
            if is_masked:
                likeliest, is_done = sampled.where(is_accepted, likeliest), is_accepted.all(1)
            best = likeliest.where(is_open[:, None], best)
            yield best, is_accepted, is_open
            is_open = is_open & ~is_done
            if not is_open.any():  # waits for the device, since a spare pass would cost far more
                return
            canvas = sampled.where(is_accepted, self._noise())

    def _predict(self, head: VocabularyHead, hidden: Tensor, temperature: float) -> _Prediction:
        parts = []
        for states, draws in head.vocabulary.chunks(hidden.flatten(0, 1), self._draws().flatten()):
            logits = head.logits(states)
            logits[:, self.vocab_size :] = -torch.inf
            shares = (logits / temperature).softmax(1)
            totals = shares[:, : self.vocab_size].cumsum(1)
            sampled = torch.searchsorted(totals, draws[:, None].float() * totals[:, -1:])[:, 0]
            embedding = head.embed(shares) if self.model.diffusion.self_conditioning else states
            parts.append((logits.argmax(1), sampled, torch.special.entr(shares).sum(1), embedding))
        columns = (torch.cat(each) for each in zip(*parts, strict=True))
        return _Prediction(*(each.unflatten(0, hidden.shape[:2]) for each in columns))

    def _noise(self) -> Tensor:
        if self.model.diffusion.corruption == "masked":
            return torch.full_like(self.positions, self.model.vocab_size)
        return (self._draws() * self.model.vocab_size).long()

    def _draws(self) -> Tensor:
        draws = np.stack([stream.random(self.positions.shape[1]) for stream in self.streams])
        return to_device(torch.from_numpy(draws), self.positions.device)


def accepted(entropy: Tensor, bound: float) -> Tensor:
    """[rows, length]: the surest places, for as long as those before them add up to the bound."""
    ascending, order = entropy.sort(dim=1, stable=True)
    is_within = ascending.cumsum(1) - ascending <= bound
    return is_within.scatter(1, order, is_within)
