"""How fast each head of a state forgets, as Mamba-2 and Gated DeltaNet both learn it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.roles import Role
from bytelatent.core.shards import compute_weight
from bytelatent.models.config import ModelConfig
from bytelatent.models.initial_values import FromUniform
from bytelatent.models.layers import Linear


def inverse_softplus(x: Tensor) -> Tensor:
    return x.expm1().log()


def one_for_each_head(config: ModelConfig, heads: int, bias: bool = False) -> Linear:
    """Such a matrix is too thin for Muon, and its outputs do not grow in number with muP."""
    matrix = Linear(config, config.dim, heads, bias)
    matrix.roles = {"weight": Role("readout")}
    return matrix


class Forgetting(nn.Module):
    """A token multiplies a head's state by exp(-rate * step), and chooses the step itself."""

    def __init__(
        self,
        heads: int,
        initial_rates: tuple[float, float],
        initial_steps: tuple[float, float],
        has_bias: bool = True,
    ) -> None:
        super().__init__()
        self.log_rate = nn.Parameter(torch.empty(heads))  # A_log in the papers' code
        self.step_bias = nn.Parameter(torch.empty(heads)) if has_bias else None  # dt_bias
        shortest, longest = map(math.log, initial_steps)
        self.initial = {
            "log_rate": FromUniform(*initial_rates, torch.log),
            "step_bias": FromUniform(shortest, longest, lambda x: inverse_softplus(x.exp())),
        }
        self.shard_dims = {"log_rate": 0, "step_bias": 0}

    def steps(self, logits: Tensor) -> Tensor:
        """[rows, length, heads] -> the same, positive and in fp32."""
        if self.step_bias is None:
            return F.softplus(logits.float())
        return F.softplus(logits.float() + compute_weight(self.step_bias).float())

    def log_decay(self, steps: Tensor) -> Tensor:
        return -compute_weight(self.log_rate).float().exp() * steps
