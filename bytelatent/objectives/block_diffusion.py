"""Denoising one canvas of each response, beside a next-token loss on the clean text."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.built_ins import register_objective
from bytelatent.core.protocols import Head, Objective
from bytelatent.core.seeds import derive_seed
from bytelatent.objectives.config import BlockDiffusionConfig

if TYPE_CHECKING:
    from bytelatent.models.config import ModelConfig


class Noise(NamedTuple):
    """Of one example, or stacked for several."""

    rate: Tensor
    block: Tensor
    """Between 0 and 1: which of the response's canvases is denoised."""
    is_conditioned: Tensor
    is_corrupted: Tensor
    """[canvas]."""
    replacements: Tensor
    """[canvas]."""


@dataclass(frozen=True)
class BlockDiffusion(Objective):
    """Takes one example in each row, whose weighted tokens are a response of whole canvases."""

    config: BlockDiffusionConfig
    canvas_length: int
    vocab_size: int
    is_masked: bool
    """Corrupted tokens become the id `vocab_size`, and only they are scored."""
    seed: int

    @property
    def weights(self) -> Mapping[str, float]:
        return {"denoising": 1.0, "encoder": self.config.encoder_weight}

    def noise(self, row_id: int) -> Noise:
        config, rng = self.config, np.random.default_rng(derive_seed(self.seed, "noise", row_id))
        rate = rng.uniform(config.min_noise, 1)
        draws = (rate, rng.random(), rng.random() < config.self_conditioning_rate)
        is_corrupted = rng.random(self.canvas_length) < rate
        ids = rng.integers(self.vocab_size, size=self.canvas_length)
        ids = np.full_like(ids, self.vocab_size) if self.is_masked else ids
        return Noise(*(torch.from_numpy(np.asarray(each)) for each in (*draws, is_corrupted, ids)))

    def prepare(self, batch: Batch) -> Batch:
        """Each row becomes its clean text, with shifted targets, and then a noisy canvas."""
        assert batch.lengths is not None
        clean, size = batch.tokens, self.canvas_length
        drawn = map(self.noise, batch.row_ids.tolist())
        noise = Noise(*map(torch.stack, zip(*drawn, strict=True)))
        canvases = batch.loss_weights.count_nonzero(1) // size
        starts = batch.lengths - size * (canvases - (noise.block * canvases).long())
        places, own = torch.arange(clean.shape[1]), starts[:, None] + torch.arange(size)
        answer, weights = clean.gather(1, own), torch.ones(own.shape)
        if self.is_masked:  # which makes the loss a bound on the negative log-likelihood
            weights = (noise.is_corrupted / noise.rate[:, None]).float()
        has_next = (places < batch.lengths[:, None] - 1) & (self.config.encoder_weight > 0)
        weights = torch.cat([has_next.float(), weights], 1)
        is_scored = weights != 0
        parts = [is_scored[:, :-size], is_scored[:, -size:]]
        flat = torch.arange(weights.numel()).view_as(weights)
        return replace(
            batch,
            tokens=torch.cat([clean, noise.replacements.where(noise.is_corrupted, answer)], 1),
            targets=torch.cat([clean.roll(-1, 1), answer], 1),
            loss_weights=weights,
            positions=torch.cat([places.expand_as(clean), own], 1),
            extras={
                "encoder": flat[:, :-size][parts[0]],
                "denoising": flat[:, -size:][parts[1]],
                "noise": noise.is_corrupted.sum(),
            },
            model_inputs={"conditioned": noise.is_conditioned.nonzero()[:, 0]},
        )

    def counts(self, batch: Batch) -> dict[str, float]:
        canvas = len(batch.tokens) * self.canvas_length
        return {"denoising": canvas, "encoder": len(batch.extras["encoder"]), "noise": canvas}

    def sums(self, batch: Batch, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        def cross_entropy(places: Tensor) -> Tensor:
            parts = (hidden, batch.targets, batch.loss_weights)
            return head.cross_entropy(*(x.flatten(0, 1).index_select(0, places) for x in parts))

        sums = {name: cross_entropy(batch.extras[name]) for name in self.weights}
        return sums | {"noise": batch.extras["noise"].float()}


@register_objective("block_diffusion")
def block_diffusion(
    config: BlockDiffusionConfig, model_config: "ModelConfig", seed: int
) -> BlockDiffusion:
    diffusion, vocab_size = model_config.diffusion, model_config.vocab_size
    assert diffusion and vocab_size
    is_masked = diffusion.corruption == "masked"
    return BlockDiffusion(config, diffusion.canvas_length, vocab_size, is_masked, seed)
