"""The losses of GRPO, its later variants, and PPO.

A batch has a completion in each row, or in each branch of a row. `extras` has what the rollout
recorded for each sampled token:

- `advantages`, and for PPO `values` and `returns`;
- log-probabilities: `old`, `reference` and the `sampler`'s;
- `is_kept`, which is 0 throughout a completion that gets no loss;
- `mean_length`: the tokens that get a loss in the whole rollout, over its completions.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.built_ins import register_objective
from bytelatent.core.protocols import Head, Objective
from bytelatent.objectives.online_config import GrpoConfig, PolicyGradientConfig, PpoConfig

Terms = dict[str, Tensor]

# These are always means over what is scored, whatever divides the loss.
_PLAIN_MEANS = ("entropy", "ratio", "clipped", "sampler_ratio", "sampler_clipped")


@dataclass(frozen=True)
class PolicyGradient(Objective):
    """Averages the terms that a subclass gives for each of a batch's n sampled tokens."""

    config: PolicyGradientConfig

    def token_terms(self, batch: Batch, head: Head, states: Tensor, log_probs: Tensor) -> Terms:
        raise NotImplementedError

    @property
    def logged_terms(self) -> list[str]:
        return ["ratio", "clipped", *["kl"] * self.config.needs_reference]

    def counts(self, batch: Batch) -> dict[str, float]:
        scored = self._token_weights(batch).sum().item()
        denominator = self._denominator(batch, scored)
        names = [*self.weights, *self.logged_terms]
        return {name: scored if name in _PLAIN_MEANS else denominator for name in names}

    def sums(self, batch: Batch, head: Head, hidden: Tensor) -> Terms:
        states = batch.select(hidden)  # [n, dim]
        log_probs, entropies = head.log_probs_and_entropies(
            states, batch.select(batch.targets), self.config.rollout.temperature
        )
        terms = self.token_terms(batch, head, states, log_probs)
        terms["entropy"] = entropies if self.config.entropy_coef else entropies.detach()
        weights = self._token_weights(batch)
        return {name: (values * weights).sum() for name, values in terms.items()}

    def _token_weights(self, batch: Batch) -> Tensor:
        weights = batch.select(batch.loss_weights)
        if self.config.average == "sequence":
            weights = weights / _sum_over_completion(batch, weights)
        return weights * _recorded(batch, "is_kept", torch.ones_like(weights))

    def _denominator(self, batch: Batch, scored: float) -> float:
        """This batch's share. A completion without a loss still counts as a completion."""
        if self.config.average == "token":
            return scored
        completions = len(_completion_numbers(batch).unique())
        if self.config.average == "rollout_token":  # DAPO, https://arxiv.org/abs/2503.14476
            return completions * batch.extras["mean_length"].max().item()
        if self.config.average == "max_length":  # Dr. GRPO, https://arxiv.org/abs/2503.20783
            return completions * self.config.rollout.max_new_tokens
        return completions


@register_objective("grpo")
@dataclass(frozen=True)
class Grpo(PolicyGradient):
    """https://arxiv.org/abs/2402.03300"""

    config: GrpoConfig

    @property
    def weights(self) -> Mapping[str, float]:
        config = self.config
        weights = {"policy": 1.0, "entropy": -config.entropy_coef}
        return weights | ({"kl": config.kl_coef} if config.needs_reference else {})

    @property
    def logged_terms(self) -> list[str]:
        of_sampler = ["sampler_ratio", "sampler_clipped"] * self.config.needs_sampler_log_probs
        return [*super().logged_terms, *of_sampler]

    def token_terms(self, batch: Batch, head: Head, states: Tensor, log_probs: Tensor) -> Terms:
        config = self.config
        advantages = batch.select(batch.extras["advantages"])
        # Without a record, the weights have not moved since the rollout arrived.
        old = _recorded(batch, "old", log_probs.detach())
        log_ratio = log_probs - old
        if config.ratio_level == "sequence":  # GSPO, https://arxiv.org/abs/2507.18071
            lengths = _sum_over_completion(batch, torch.ones_like(log_ratio))
            ratio = (_sum_over_completion(batch, log_ratio) / lengths).exp()
        else:
            ratio = log_ratio.exp()

        if config.loss == "cispo":
            terms = _cispo(ratio, advantages, log_probs, config.ratio_cap)
        else:
            terms = _clipped(ratio, advantages, config.clip, config.clip_high or config.clip)
        if config.needs_sampler_log_probs:
            sampler_log_ratio = old - batch.select(batch.extras["sampler"])
            weight, is_outside = self._importance_weight(batch, sampler_log_ratio)
            terms["policy"] = terms["policy"] * weight
            terms["sampler_ratio"] = sampler_log_ratio.exp()
            terms["sampler_clipped"] = is_outside.float()
        if config.needs_reference:
            kl = _kl_estimate(batch, log_probs)
            terms["kl"] = kl * log_ratio.exp() if config.kl_bias_correction else kl
        return terms

    def _importance_weight(self, batch: Batch, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        """Truncated importance sampling (Ionides, 2008), and where it met a bound."""
        bounds = self.config.importance_sampling
        if bounds.mode.startswith("sequence"):
            log_ratio = _sum_over_completion(batch, log_ratio)
        weight = log_ratio.exp()
        is_outside = (weight < bounds.min) | (weight > bounds.max)
        if bounds.mode.endswith("mask"):
            return weight.masked_fill(is_outside, 0.0), is_outside
        return weight.clamp(bounds.min, bounds.max), is_outside


@register_objective("ppo")
@dataclass(frozen=True)
class Ppo(PolicyGradient):
    """https://arxiv.org/abs/1707.06347. The divergence is part of its rewards, not of its loss."""

    config: PpoConfig

    @property
    def weights(self) -> Mapping[str, float]:
        config = self.config
        return {"policy": 1.0, "entropy": -config.entropy_coef, "value": config.value_coef}

    def token_terms(self, batch: Batch, head: Head, states: Tensor, log_probs: Tensor) -> Terms:
        config = self.config
        recorded = {name: batch.select(values) for name, values in batch.extras.items()}
        ratio = (log_probs - recorded["old"]).exp()
        terms = _clipped(ratio, recorded["advantages"], config.clip, config.clip)
        if config.needs_reference:
            terms["kl"] = _kl_estimate(batch, log_probs)

        values, old_values = head.values(states), recorded["values"]
        held = old_values + (values - old_values).clamp(-config.value_clip, config.value_clip)
        errors = ((each - recorded["returns"]).square() for each in (values, held))
        terms["value"] = torch.maximum(*errors) / 2
        return terms


def _clipped(ratio: Tensor, advantages: Tensor, below: float, above: float) -> Terms:
    plain = ratio * advantages
    clipped = ratio.clamp(1 - below, 1 + above) * advantages
    return {
        "policy": -torch.minimum(plain, clipped),
        "ratio": ratio.detach(),
        "clipped": (clipped < plain).float(),
    }


def _cispo(ratio: Tensor, advantages: Tensor, log_probs: Tensor, cap: float) -> Terms:
    """https://arxiv.org/abs/2506.13585"""
    ratio = ratio.detach()
    return {
        "policy": -ratio.clamp(max=cap) * advantages * log_probs,
        "ratio": ratio,
        "clipped": (ratio > cap).float(),
    }


def _kl_estimate(batch: Batch, log_probs: Tensor) -> Tensor:
    """Never negative, and unbiased on the policy's own samples."""
    gap = batch.select(batch.extras["reference"]) - log_probs
    return gap.exp() - gap - 1


def _recorded(batch: Batch, name: str, default: Tensor) -> Tensor:
    return batch.select(batch.extras[name]) if name in batch.extras else default


def _completion_numbers(batch: Batch) -> Tensor:
    """[n]: each token's completion. They are numbered from 0, in the order of their tokens."""
    rows = torch.arange(len(batch.tokens), device=batch.tokens.device)
    marks = [rows[:, None].expand_as(batch.tokens), batch.segment_ids, batch.branch_ids]
    owners = torch.stack([batch.select(each) for each in marks if each is not None])
    begins_another = (owners.diff(dim=1, prepend=owners[:, :1]) != 0).any(0)
    return begins_another.cumsum(0)


def _sum_over_completion(batch: Batch, values: Tensor) -> Tensor:
    """[n] -> [n]: each token gets the sum over the tokens of its completion."""
    numbers = _completion_numbers(batch)
    # There are at most n completions, and asking how many would wait for the GPU.
    totals = torch.zeros_like(values).index_put((numbers,), values, accumulate=True)
    return totals[numbers]
