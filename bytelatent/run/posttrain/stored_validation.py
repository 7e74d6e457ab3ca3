"""How apps.eval validates a checkpoint of post-training."""

import logging

from bytelatent.checkpoint.store import Manifest
from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import ENVIRONMENTS, OBJECTIVES, REWARDS
from bytelatent.core.errors import UserError
from bytelatent.data.formats.reading import format_of, read_records
from bytelatent.data.sources import Source
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.validation import TextValidation, Validation
from bytelatent.objectives.online_config import Online
from bytelatent.posttrain.validation import ExampleValidation
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.references import reference_of
from bytelatent.run.posttrain.resolving import recipe_of

logger = logging.getLogger(__name__)


def stored_validations(
    stored: Pretrained, run: RunConfig, source: Source, config: EvalConfig
) -> list[Validation]:
    """By the run's own objective, except on plain text. Warns where there can be none."""
    assert stored.manifest is not None
    if holds_text(source):
        return [TextValidation(source)]
    if run.objective.has_own_validation:
        return []
    if obstacle := _obstacle(run, stored.manifest):
        logger.warning("%s", obstacle)
        return []
    recipe = recipe_of(run, stored.tokenizer)
    return [ExampleValidation(source, recipe, stored.manifest, config.generator)]


def _obstacle(run: RunConfig, manifest: Manifest) -> str | None:
    objective = run.objective
    if isinstance(objective, Online):
        reward = objective.reward
        if reward.function or not (objective.verifies or reward.model or objective.has_own_rewards):
            return "No held-out reward: code that a checkpoint names is never run."
        missing = [name for name in reward.functions if name not in REWARDS]
        if (environment := objective.environment.name) and environment not in ENVIRONMENTS:
            missing.append(environment)
        if missing:
            return (
                f"No held-out reward: {missing[0]} is not registered. Add its file to plugins. "
                "The run folder has copies in plugins/."
            )
        return None
    if objective.name not in OBJECTIVES:
        return (
            f"No validation loss: the objective {objective.name} is not registered. Add its file "
            "to plugins. The run folder has copies in plugins/."
        )
    if manifest.reference:
        try:
            reference_of(manifest)
        except UserError as error:
            return f"No validation loss: {error}"
    return None


def holds_text(source: Source) -> bool:
    path, names = (source.validation or source.training)[0], source.config.text_fields
    if format_of(path.name) == "megatron":
        return True
    first = next(read_records(path, source.config), None)
    return (
        first is not None and isinstance(first.fields, dict) and bool(first.fields.keys() & names)
    )
