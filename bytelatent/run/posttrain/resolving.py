"""What post-training settles without torch: its examples, its steps and its reference."""

import logging
import math
from dataclasses import replace

from bytelatent.checkpoint.store import Origin
from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import RESOLVERS
from bytelatent.core.errors import UserError
from bytelatent.data.examples.plan import Plan
from bytelatent.data.examples.resuming import continued
from bytelatent.data.repetition import warn_of_repeated_examples
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.models.config import ModelConfig
from bytelatent.objectives.base_config import Referenced
from bytelatent.objectives.online_config import Online
from bytelatent.posttrain.environment import environment_class
from bytelatent.posttrain.recipe import Recipe
from bytelatent.posttrain.rewards import registered_reward
from bytelatent.pretrained.locate import locate, origin_of
from bytelatent.run.preflight import Preflight
from bytelatent.run.resumed_sources import source_names_in

logger = logging.getLogger(__name__)


def recipe_of(config: RunConfig, tokenizer: Tokenizer) -> Recipe:
    appended_tokens = config.model.network.appended_tokens
    return Recipe(config.objective, config.data, tokenizer, config.seed, appended_tokens)


@RESOLVERS.register("posttrain")
def with_examples(run: Preflight) -> Preflight:
    config, model = run.config, run.manifest.model
    if isinstance(config.objective, Online):
        _check_own_code(config.objective)
    plan = recipe_of(config, run.corpus.tokenizer).plan(run.corpus.sources)
    if run.resumes:
        old_names = source_names_in(run.resumes.manifest.config["data"])
        new_names = source_names_in(config.data.model_dump())
        plan, renamed = continued(plan, run.resumes.data_state(), old_names, new_names)
        run = replace(run, renamed=renamed)
    if isinstance(config.objective, Online) and model.context_length < config.data.seq_len:
        raise UserError("Rollouts need all of data.seq_len. Lower it to model.max_seqlen.")
    run = replace(run, config=_with_steps(config, plan), plan=plan)
    return run.with_manifest(reference=run.manifest.reference or _reference_of(config, model))


def _check_own_code(objective: Online) -> None:
    for name in objective.reward.functions:
        registered_reward(name, objective.reward.options.get(name, {}))
    if objective.environment.name is not None:
        environment_class(objective.environment)


def _with_steps(config: RunConfig, plan: Plan) -> RunConfig:
    """Turns epochs into steps, and warns of the examples that will repeat."""
    objective, rows = config.objective, config.data.rows_per_update
    if rows > len(plan):
        logger.warning(
            "An epoch has only %d row(s), so a batch of %d repeats them.", len(plan), rows
        )
    updates_on_a_row = objective.rollout.epochs if isinstance(objective, Online) else 1
    if config.epochs is None:
        epochs = config.steps / updates_on_a_row * rows / len(plan)
        warn_of_repeated_examples(plan, epochs, are_asked_for=False)
        return config
    warn_of_repeated_examples(plan, config.epochs, are_asked_for=True)
    steps = math.ceil(config.epochs * len(plan) / rows) * updates_on_a_row
    return config.model_copy(update={"steps": steps})


def _reference_of(config: RunConfig, model: ModelConfig) -> Origin | None:
    objective = config.objective
    if not (isinstance(objective, Referenced) and objective.needs_reference):
        return None
    if path := objective.reference or config.lora.load:
        theirs = locate(path).model
        as_ours = theirs.model_copy(update={"heads": model.heads, "mtp": model.mtp})
        is_alike = as_ours.architecture() == model.architecture()
        if theirs.heads == "value" or not is_alike:
            raise UserError(
                f"The reference {path} has another architecture. Name one of the policy's."
            )
    return origin_of(path or config.init_from, config.seed)
