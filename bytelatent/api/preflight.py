"""What can be checked about a run without torch."""

import importlib.util
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bytelatent.api.folder_checks import check_folder, check_retention
from bytelatent.api.resumed_sources import renamed_examples, renamed_texts
from bytelatent.checkpoint.store import Checkpoint, CheckpointStore, Manifest, Origin
from bytelatent.config.init_from import adapters_tokenizer
from bytelatent.config.layouts import arrange, changed
from bytelatent.config.moved_origins import follow_moves
from bytelatent.config.plugins import check_registered, load_run_plugins
from bytelatent.config.resume import Change, check_resume
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.core.plugins import Plugin
from bytelatent.core.run_folder import RunFolder
from bytelatent.data.corpus import Corpus
from bytelatent.data.examples.plan import Plan
from bytelatent.data.repetition import warn_of_repeated_examples
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.evaluation.chat_prompts import check_has_template
from bytelatent.evaluation.task_files import has_only_embedded_tasks, task_folders
from bytelatent.models.config import ModelConfig
from bytelatent.objectives.config import Online, Referenced
from bytelatent.parallel.layout import Layout
from bytelatent.parallel.stages import Pipeline
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.locate import locate, origin_of
from bytelatent.pretrained.patchers import locate_entropy_model, with_sizes_of
from bytelatent.tuning.recipe import Recipe

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preflight:
    config: RunConfig
    """With the global batch fixed."""
    layout: Layout
    pipeline: Pipeline
    folder: RunFolder
    corpus: Corpus
    manifest: Manifest
    """For this run's checkpoints, at the step from which it goes on."""
    resumes: Checkpoint | None
    damaged: dict[int, str]
    """The later checkpoints, by step, which are to be set aside."""
    changes: list[Change]
    plan: Plan | None
    """Of post-training's examples."""
    plugins: Sequence[Plugin] = ()
    entropy: Pretrained | None = None
    """That a new BLT is to hold."""
    seconds_spent: float = 0.0
    """On training that."""
    fills_weights: bool = True
    """False where their values do not matter, as on the emulated GPU."""

    @property
    def recipe(self) -> Recipe:
        return recipe_of(self.config, self.corpus.tokenizer)

    @property
    def plugin_copies(self) -> list[Path]:
        return [plugin.record.copy_in(self.folder.path) for plugin in self.plugins]

    def index_texts(self) -> None:
        """For a run with no ranks to share this work: a bad file then shows before torch loads."""
        if self.plan is None:
            self.corpus.training(self.manifest.model.vocab_size)


def preflight(
    config: RunConfig,
    ranks: int,
    find_damage: Callable[[Checkpoint], str | None] = Checkpoint.find_damage,
) -> Preflight:
    """Writes nothing into the run folder."""
    folder = RunFolder.at(config.dump_dir)
    plugins = load_run_plugins(config.plugins, config.dump_dir)
    check_registered(config)
    checkpoint, damaged = CheckpointStore(folder.checkpoints).newest_sound(find_damage)
    saved = follow_moves(checkpoint.manifest, config) if checkpoint else None
    check_folder(folder, saved)
    _check_watchers(config, ranks)
    corpus = _find_corpus(config, checkpoint)
    if config.eval.enabled:
        task_folders(config.eval)
        if config.eval.harness.tasks and config.eval.harness.apply_chat_template:
            check_has_template(corpus.tokenizer)

    data = config.data
    if saved and data.global_batch_size is None:
        rows = saved.config["data"]["global_batch_size"]
        data = data.model_copy(update={"global_batch_size": rows})
    objective = config.objective.settled(saved.config.get("objective") if saved else None)
    arrangement = arrange(config.model_copy(update={"data": data, "objective": objective}), ranks)
    config, plan, renamed = arrangement.config, None, dict[str, str]()
    if config.objective.reads != "text":
        plan = recipe_of(config, corpus.tokenizer).plan(corpus.sources)
        if checkpoint:
            plan, renamed = renamed_examples(checkpoint, config.data, plan)
        config = _with_steps(config, plan)
    model = _with_known_patcher(complete_model(config, corpus.tokenizer), config, corpus, saved)
    if checkpoint and plan is None:
        renamed = renamed_texts(checkpoint, config.data, corpus, model.vocab_size)
    manifest = Manifest(
        step=saved.step if saved else 0,
        tokens=saved.tokens if saved else 0,
        model=model,
        tokenizer=corpus.tokenizer.name,
        tokenizer_fingerprint=corpus.tokenizer.fingerprint,
        add_bos=data.add_bos,
        config=config.model_dump(),
        base=(saved.base if saved else _base_of(config)),
        reference=(saved and saved.reference) or _reference_of(config, model),
        plugins=[plugin.record for plugin in plugins],
    )
    changes = check_resume(saved, manifest, config, renamed) if saved else []
    changes += check_retention(folder, saved, config) if saved else []
    layout, pipeline = arrangement.layout, arrangement.pipeline
    return Preflight(
        config,
        layout,
        pipeline,
        folder,
        corpus,
        manifest,
        checkpoint,
        damaged,
        changes,
        plan,
        plugins,
    )


def recipe_of(config: RunConfig, tokenizer: Tokenizer) -> Recipe:
    length = config.model.diffusion.canvas_length if config.model.diffusion else 0
    return Recipe(config.objective, config.data, tokenizer, config.seed, length)


def _check_watchers(config: RunConfig, ranks: int) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(config.logging, package) and importlib.util.find_spec(package) is None:
            raise UserError(f"logging.{package} needs its package: pip install {package}")
    if config.profiling.run and max(config.profiling.ranks or [0]) >= ranks:
        raise UserError(f"profiling.ranks counts from 0, and the run has {ranks} rank(s).")


def _with_steps(config: RunConfig, plan: Plan) -> RunConfig:
    """Turns post-training's epochs into steps, and warns of the examples that will repeat."""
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


def _with_known_patcher(
    model: ModelConfig, config: RunConfig, corpus: Corpus, saved: Manifest | None
) -> ModelConfig:
    """A BLT's entropy model and threshold, as far as they are settled before it starts."""
    if (blt := model.blt) is None:
        return model
    prepared, earlier = corpus.patcher, saved.model.blt if saved else None
    if path := config.patching.entropy_model:
        model = (
            changed(model, {"blt.entropy": earlier.entropy})
            if earlier
            else with_sizes_of(locate_entropy_model(path), model)
        )
    if blt.patcher.needs_entropies and blt.patcher.threshold is None:
        threshold = earlier.patcher.threshold if earlier else prepared and prepared["threshold"]
        model = changed(model, {"blt.patcher.threshold": threshold})
    if prepared:
        is_calibrated = blt.patcher.threshold is None
        ours = changed(blt.patcher, {"threshold": model.blt and model.blt.patcher.threshold})
        for key, value in ours:
            if prepared[key] != value and (key != "patch_size" or is_calibrated):
                raise UserError(
                    f"The sources were patched with patcher.{key}={prepared[key]}, and this run "
                    f"has {value}. Prepare them again with that, or from scratch set "
                    f"model.blt.patcher.{key} to match."
                )
        if prepared["entropy_model"] and not (saved or config.init_from or path):
            raise UserError("The sources are patched. Set patching.entropy_model to their model.")
    return model


def _base_of(config: RunConfig) -> Origin | None:
    return origin_of(config.init_from, config.seed) if config.lora.saves_only_adapters else None


def _reference_of(config: RunConfig, model: ModelConfig) -> Origin | None:
    objective = config.objective
    if not (isinstance(objective, Referenced) and objective.needs_reference):
        return None
    if path := objective.reference or config.lora.load:
        theirs = locate(path).model
        if (
            theirs.heads == "value"
            or theirs.architecture() | {"heads": model.heads} != model.architecture()
        ):
            raise UserError(
                f"The reference {path} has another architecture. Name one of the policy's."
            )
    return origin_of(path or config.init_from, config.seed)


def check_own_tasks(config: RunConfig) -> None:
    """Or a mistake in their settings or rows would show only at the first evaluation.

    It stands apart because it takes seconds, to import lm-eval.
    """
    tasks = config.eval.harness.tasks if config.eval.enabled else []
    can_score = config.model.diffusion is None
    if tasks and not (can_score and has_only_embedded_tasks(config.eval)):
        from bytelatent.evaluation.tasks import check_tasks

        check_tasks(config.eval, can_score)


def _find_corpus(config: RunConfig, checkpoint: Checkpoint | None) -> Corpus:
    data, template = config.data, config.data.chat_template
    is_gone = template and template != "plain" and not Path(template).expanduser().exists()
    if is_gone and checkpoint and checkpoint.manifest.config["data"]["chat_template"] == template:
        data = data.model_copy(update={"chat_template": str(checkpoint.template_file)})
    chats = config.objective.reads != "text"
    return Corpus.find(data, _inherited_tokenizer(config, checkpoint), chats)


def _inherited_tokenizer(config: RunConfig, checkpoint: Checkpoint | None) -> Tokenizer | None:
    """What a run started from may have been pruned since, so a resume uses its own copy."""
    if not (config.init_from and checkpoint):
        return adapters_tokenizer(config)
    is_same = checkpoint.manifest.config["data"]["tokenizer"] == config.data.tokenizer.model_dump()
    return checkpoint.tokenizer() if is_same else None


def complete_model(config: RunConfig, tokenizer: Tokenizer) -> ModelConfig:
    multiple = config.model.vocab_multiple_of
    vocab_size = config.model.vocab_size or -(-tokenizer.vocab_size // multiple) * multiple
    if vocab_size < tokenizer.ids_in_use:
        remedy = "Use a tokenizer that fits" if config.init_from else "Raise it, or set it to null"
        raise UserError(
            f"model.vocab_size={vocab_size} is smaller than the tokenizer's "
            f"{tokenizer.ids_in_use} tokens. {remedy}."
        )
    max_seqlen = config.model.max_seqlen or config.data.seq_len
    if isinstance(config.objective, Online) and max_seqlen < config.data.seq_len:
        raise UserError("Rollouts need all of data.seq_len. Lower it to model.max_seqlen.")
    return config.model.model_copy(update={"vocab_size": vocab_size, "max_seqlen": max_seqlen})
