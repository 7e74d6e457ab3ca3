"""From rewards to what each token of a completion is credited with."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bytelatent.objectives.online_config import GrpoConfig, PpoConfig


@dataclass
class Sample:
    """Checkpoints store it as JSON, if they fall between two updates on one rollout."""

    number: int
    """In the whole run. A prompt's samples are neighbours."""
    prompt: list[int]
    completion: list[int]
    reward: float
    scores: dict[str, list[float]] = field(default_factory=dict)
    """Each has a value for every token of the completion."""


def credit_within_groups(samples: Sequence[Sample], config: GrpoConfig) -> None:
    rewards = np.array([sample.reward for sample in samples]).reshape(-1, config.samples)
    advantages = rewards - rewards.mean(1, keepdims=True)
    if config.whiten:
        advantages /= rewards.std(1, ddof=1, keepdims=True) + 1e-4
    for sample, advantage in zip(samples, advantages.flatten().tolist(), strict=True):
        sample.scores["advantages"] = [advantage] * len(sample.completion)


def credit_by_critic(samples: Sequence[Sample], config: PpoConfig) -> None:
    """Generalised advantage estimation. Each token pays for its divergence from the reference."""
    for sample in samples:
        scores = sample.scores
        rewards = -config.kl_coef * np.subtract(
            scores["old"], scores.get("reference", scores["old"])
        )
        rewards[-1] += sample.reward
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
