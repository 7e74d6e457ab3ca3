"""A patching rule with its entropy model, for whole texts outside a BLT's forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import xxhash
from torch import Tensor

from bytelatent.models.blt.config import PatcherConfig
from bytelatent.models.blt.patching import Sample, calibrated, entropy_of, offsets_in, patch_ends
from bytelatent.models.decoder import Decoder


@dataclass(frozen=True)
class Patcher:
    config: PatcherConfig
    model: Decoder | None

    def describe(self) -> dict[str, Any]:
        """Equal for patchers that cut alike, wherever their weights were read from."""
        if self.model is None:
            return self.config.model_dump() | {"entropy_model": None}
        shape = self.model.config
        facts = (shape.n_heads, shape.rope_theta, shape.norm_eps, shape.sliding_window)
        digest = xxhash.xxh3_64(repr(facts).encode())
        for _, tensor in sorted(self.model.state_dict().items()):
            digest.update(tensor.float().cpu().numpy().tobytes())
        return self.config.model_dump() | {"entropy_model": digest.hexdigest()}

    def calibrated(self, samples: Sequence[Sample], tolerance: float = 0.05) -> "Patcher":
        return replace(self, config=calibrated(self.config, samples, tolerance))

    def of_row(self, tokens: Tensor, segment_ids: Tensor | None = None) -> Sample:
        """[1, length]."""
        offsets = offsets_in(tokens, segment_ids)
        return Sample(tokens, offsets, self._entropies(tokens, offsets, segment_ids))

    def of_text(self, ids: Sequence[int]) -> Sample:
        """Of any length: the model reads it in windows that overlap by a quarter."""
        tokens = torch.tensor([ids], dtype=torch.int64)
        if self.model is None or len(ids) <= (longest := self.model.config.context_length):
            return self.of_row(tokens)
        overlap, parts = longest // 4, []
        for start in range(0, len(ids) - overlap, longest - overlap):
            entropies = self.of_row(tokens[:, start : start + longest]).entropies
            assert entropies is not None
            parts.append(entropies[:, overlap if start else 0 :])
        return Sample(tokens, offsets_in(tokens, None), torch.cat(parts, 1))

    def ends(self, sample: Sample) -> Tensor:
        """[length]."""
        return patch_ends(self.config, sample)[0]

    @torch.inference_mode()
    def _entropies(self, tokens: Tensor, offsets: Tensor, segments: Tensor | None) -> Tensor | None:
        if (model := self.model) is None:
            return None
        tokens, offsets = tokens.to(model.device), offsets.to(model.device)
        segments = None if segments is None else segments.to(model.device)
        return model(tokens, offsets, entropy_of, segment_ids=segments).cpu()
