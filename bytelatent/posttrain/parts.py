"""Builds what training and validation have in common."""

from bytelatent.core.errors import UserError
from bytelatent.generation.config import GeneratorConfig, Sampling
from bytelatent.objectives.online_config import Online, RolloutConfig
from bytelatent.parallel.world import World
from bytelatent.posttrain.rewards import RewardFunction, load_function, verifier
from bytelatent.posttrain.sampling import Judge
from bytelatent.pretrained.loading import lay_out, load_text_model
from bytelatent.pretrained.locate import locate


def build_judge(config: Online, own: RewardFunction | None, world: World) -> Judge:
    """Collective. `own` takes the place of the config's function."""
    reward, model = config.reward, None
    with world.together():
        own = own or (load_function(reward.function) if reward.function else None)
        functions = [each for each in (own, verifier if reward.verifies else None) if each]
        if not (functions or reward.model):
            raise UserError("There is no reward. Set objective.reward.model, verifier or function.")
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
    return Judge(functions, reward.missing_eos_penalty, world, model)


def sampling_of(rollout: RolloutConfig) -> Sampling:
    """Only a temperature, which the trainer can apply too: a cut-off would bias its gradient."""
    return Sampling(
        max_new_tokens=rollout.max_new_tokens, temperature=rollout.temperature, draw=rollout.draw
    )
