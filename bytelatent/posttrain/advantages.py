"""From rewards to what each token of a completion is credited with."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bytelatent.objectives.online_config import GrpoConfig, PpoConfig

Array = NDArray[np.float64]
_EPSILON = 1e-4


@dataclass
class Sample:
    """Checkpoints store it as JSON, if they fall between two updates on one rollout."""

    number: int
    """In the whole run. A prompt's samples are neighbours."""
    prompt: list[int]
    completion: list[int]
    reward: float | None
    """The weighted sum. None if all of the rewards have abstained."""
    scores: dict[str, list[float]] = field(default_factory=dict)
    """Each has a value for every sampled token."""
    is_sampled: list[bool] | None = None
    """For each token of the completion, if some may be an environment's."""
    has_ended: bool = True
    rewards: dict[str, float | None] = field(default_factory=dict)
    """By name, without their weights."""

    @property
    def sampled_tokens(self) -> int:
        return len(self.completion) if self.is_sampled is None else sum(self.is_sampled)


def credit_within_groups(samples: Sequence[Sample], config: GrpoConfig) -> None:
    """GRPO's advantages (https://arxiv.org/abs/2402.03300). A sample without a reward gets 0."""
    # [prompts, samples]. numpy turns None into NaN, which the statistics below pass over.
    rewards = np.array([sample.reward for sample in samples], float).reshape(-1, config.samples)
    if config.whiten_each_reward:
        advantages = _whitened_apart(samples, config, has_none=np.isnan(rewards))
    else:
        advantages = rewards - _mean(rewards)
        if config.whiten:
            peers = rewards if config.whiten_over == "group" else rewards.reshape(1, -1)
            advantages /= _deviation(peers) + _EPSILON
    for sample, advantage in zip(samples, np.nan_to_num(advantages).flat, strict=True):
        sample.scores["advantages"] = [float(advantage)] * sample.sampled_tokens


def _whitened_apart(
    samples: Sequence[Sample], config: GrpoConfig, has_none: NDArray[np.bool_]
) -> Array:
    """So that no reward drowns another by its scale (https://arxiv.org/abs/2601.05242)."""
    total = np.zeros(has_none.shape)
    for name in samples[0].rewards:
        values = np.array([sample.rewards[name] for sample in samples], float)
        weight = config.reward.weights.get(name, 1.0)
        total += weight * np.nan_to_num(_standardised(values.reshape(total.shape)))
    total[has_none] = np.nan
    return _standardised(total.reshape(1, -1))


def _standardised(values: Array) -> Array:
    return (values - _mean(values)) / (_deviation(values) + _EPSILON)


def _mean(values: Array) -> Array:
    """[rows, n] -> [rows, 1], of the values that are not NaN."""
    counts = np.isfinite(values).sum(1, keepdims=True)
    return np.nansum(values, 1, keepdims=True) / counts.clip(min=1)


def _deviation(values: Array) -> Array:
    """The same for the standard deviation, with n - 1 in its denominator."""
    counts = np.isfinite(values).sum(1, keepdims=True)
    squares = np.nansum((values - _mean(values)) ** 2, 1, keepdims=True)
    return np.sqrt(squares / (counts - 1).clip(min=1))


def credit_by_critic(samples: Sequence[Sample], config: PpoConfig) -> None:
    """Generalised advantage estimation. Each token pays for its divergence from the reference."""
    known = [sample.reward for sample in samples if sample.reward is not None]
    typical_reward = sum(known) / max(1, len(known))
    for sample in samples:
        scores = sample.scores
        rewards = -config.kl_coef * np.subtract(
            scores["old"], scores.get("reference", scores["old"])
        )
        rewards[-1] += typical_reward if sample.reward is None else sample.reward
        values = np.array([*scores["values"], 0.0])
        advantages = rewards + config.gamma * values[1:] - values[:-1]
        for place in reversed(range(len(advantages) - 1)):
            advantages[place] += config.gamma * config.lam * advantages[place + 1]
        scores["advantages"], scores["returns"] = (
            advantages.tolist(),
            (advantages + values[:-1]).tolist(),
        )
    if config.whiten:
        everyones = np.concatenate([sample.scores["advantages"] for sample in samples])
        mean, deviation = everyones.mean(), np.sqrt(everyones.var() + 1e-8)
        for sample in samples:
            sample.scores["advantages"] = (
                (sample.scores["advantages"] - mean) / deviation
            ).tolist()
