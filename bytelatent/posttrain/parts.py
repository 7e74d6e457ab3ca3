"""Builds what training and validation have in common."""

import logging
from functools import partial

from bytelatent.core.errors import UserError
from bytelatent.generation.config import GeneratorConfig, Sampling
from bytelatent.objectives.online_config import Online, RolloutConfig
from bytelatent.parallel.world import World
from bytelatent.posttrain.environment import gives_reward
from bytelatent.posttrain.rewards import (
    Reward,
    RewardFunction,
    load_function,
    registered_reward,
    verifier,
)
from bytelatent.posttrain.sampling import Completer, complete
from bytelatent.posttrain.turns import complete_in_turns
from bytelatent.posttrain.verdicts import Judge
from bytelatent.pretrained.loading import lay_out, load_text_model
from bytelatent.pretrained.locate import locate

logger = logging.getLogger(__name__)


def build_judge(config: Online, own: RewardFunction | None, world: World) -> Judge:
    """Collective. `own` takes the place of the config's function."""
    reward, model = config.reward, None
    with world.together():
        own = own or (load_function(reward.function) if reward.function else None)
        functions = [
            registered_reward(name, reward.options.get(name, {})) for name in reward.functions
        ]
        if own:
            # This key has always taken None for a forgotten `return`.
            title = getattr(own, "__name__", str(own))
            functions.append(Reward("function", title, own, may_abstain=False))
        if config.verifies:
            functions.append(Reward("verifier", "verifier", verifier))
        if not (functions or reward.model or gives_reward(config.environment)):
            raise UserError(
                "There is no reward. Set objective.reward.model, verifier, function or functions."
            )
        stored = locate(reward.model) if reward.model else None
        if stored and stored.model.heads != "value":
            raise UserError(
                f"objective.reward.model={reward.model} is not an outcome reward model. "
                "+experiment=orm trains one."
            )
    if stored:
        holding = GeneratorConfig.among(config.rollout)
        world = lay_out(stored, holding, world)
        model = load_text_model(stored, holding, world)
    judge = Judge(config, functions, world, model)
    for name in sorted(reward.weights.keys() - judge.names):
        logger.warning("objective.reward.weights has %s, but this run has no such reward.", name)
    return judge


def completer_of(config: Online) -> Completer:
    """It holds only names and settings, so that it can be sent to a sampling job."""
    if config.environment.name is None:
        return partial(complete, with_log_probs=config.needs_sampler_log_probs)
    return partial(
        complete_in_turns,
        config=config.environment,
        with_log_probs=config.needs_sampler_log_probs,
    )


def sampling_of(rollout: RolloutConfig) -> Sampling:
    """Only a temperature, which the trainer can apply too: a cut-off would bias its gradient."""
    return Sampling(
        max_new_tokens=rollout.max_new_tokens, temperature=rollout.temperature, draw=rollout.draw
    )
