"""Builds what samples from the model that is being trained."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bytelatent.generation.config import GeneratorConfig
from bytelatent.generation.text_model import TextModel
from bytelatent.models.decoder import Decoder
from bytelatent.objectives.online_config import RolloutConfig
from bytelatent.parallel.world import World
from bytelatent.posttrain import remote
from bytelatent.posttrain.parts import sampling_of
from bytelatent.posttrain.recipe import Recipe
from bytelatent.posttrain.sampling import Completer, Replica, Sampler, complete, live_weights
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.loading import lay_out, load_decoder
from bytelatent.run.clusters import side_cluster
from bytelatent.run.posttrain.resolving import recipe_of
from bytelatent.run.preflight import Preflight
from bytelatent.system.plugins import with_plugins

_SAMPLING_MINUTES = 24 * 60  # After these, another job takes over.


def build_sampler(
    run: Preflight,
    rollout: RolloutConfig,
    model: Decoder,
    world: World,
    completer: Completer = complete,
) -> Sampler:
    """Collective. A copy of `model` on these ranks, or with `rollout.gpus` in a job of its own."""
    shape = run.manifest.model.model_copy(update={"heads": "vocabulary"})
    generator = GeneratorConfig.among(rollout)
    recipe = recipe_of(run.config, run.corpus.tokenizer)
    build = partial(_empty_replica, Pretrained("", shape, _no_weights, None), generator, recipe)
    weights, sampling = partial(live_weights, model, world), sampling_of(rollout)
    if rollout.gpus is None:
        return Replica(*build(world), sampling, weights, completer)

    def submit(function: Callable[[], None]) -> Any:
        job = partial(with_plugins, run.plugin_copies, function)
        minutes = getattr(run.config.launcher, "time_minutes", None) or _SAMPLING_MINUTES
        gpus, unit = rollout.gpus or 1, rollout.tp_size
        cluster = side_cluster(run.config, "rollouts", gpus, unit, minutes)
        return cluster.submit(job, run.folder.logs / "rollouts")

    serve = partial(remote.serve, build=build, sampling=sampling, completer=completer)
    return remote.RemoteSampler(run.folder.path / ".rollouts", submit, serve, weights, world)


def _no_weights() -> Callable[[object], None]:
    return lambda tensors: None


def _empty_replica(
    shape: Pretrained, generator: GeneratorConfig, recipe: Recipe, world: World
) -> tuple[TextModel, World]:
    world, tokenizer = lay_out(shape, generator, world), recipe.tokenizer
    decoder = load_decoder(shape, generator, world)
    reading = {"enable_thinking": recipe.data.enable_thinking}
    return TextModel(
        decoder, tokenizer, recipe.data.add_bos, tokenizer.eos_id, generator.max_tokens, reading
    ), world
