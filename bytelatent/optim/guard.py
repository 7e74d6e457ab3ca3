"""Decides whether an update is applied, on the device, so that no step waits for the answer."""

import torch
from torch import Tensor

from bytelatent.optim.config import SpikesConfig

_REMEMBERED, _FEWEST_TO_JUDGE_BY = 100, 10


class Guard:
    def __init__(self, config: SpikesConfig, device: torch.device) -> None:
        self._config = config
        self._norms = torch.full((_REMEMBERED,), torch.nan, device=device)  # of applied updates
        self.counts = {
            name: torch.zeros((), dtype=torch.int64, device=device)
            for name in ("skipped", "in_a_row", "most_in_a_row", "rollbacks")
        }

    def refuses(self, norm: Tensor) -> Tensor:
        """A boolean: whether the gradient of this norm is not finite, or is an outlier."""
        counts = self.counts
        refused = ~(norm < torch.inf)  # NaN fails the comparison too. `isfinite` takes 4 launches.
        if factor := self._config.factor:
            # Outliers that last are the new level, as after a change of the mix.
            has_lasted = counts["in_a_row"] >= self._config.max_skips
            self._norms.masked_fill_(has_lasted, torch.nan)
            can_judge = self._norms[-_FEWEST_TO_JUDGE_BY].isfinite()
            refused |= can_judge & (norm > factor * self._norms.nanquantile(0.5))
        with_this_norm = torch.cat([self._norms[1:], norm[None]])
        torch.where(refused, self._norms, with_this_norm, out=self._norms)
        counts["skipped"] += refused
        counts["in_a_row"].add_(1).mul_(refused)
        counts["most_in_a_row"].clamp_(min=counts["in_a_row"])
        return refused

    def tensors(self) -> dict[str, Tensor]:
        return {f"guard.{name}": t for name, t in {"norms": self._norms, **self.counts}.items()}
