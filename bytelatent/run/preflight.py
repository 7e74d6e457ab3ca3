"""Resolves a config against its data and its run folder, and checks it. It needs no torch."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from bytelatent.checkpoint.branching import BranchPoint
from bytelatent.checkpoint.store import Checkpoint, CheckpointStore, Manifest
from bytelatent.config.branches import find_branch_point
from bytelatent.config.budgets import with_steps_for_tokens
from bytelatent.config.init_from import starting_tokenizer
from bytelatent.config.layouts import arrange
from bytelatent.config.moved_origins import follow_moves
from bytelatent.config.plugins import check_registered, load_run_plugins
from bytelatent.config.resume import Change, check_branch, check_resume
from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import RESOLVERS
from bytelatent.core.errors import UserError
from bytelatent.data.chat.renderer import NAMED_TEMPLATES
from bytelatent.data.corpus import Corpus
from bytelatent.data.examples.plan import Plan
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.evaluation.chat_prompts import check_has_template
from bytelatent.evaluation.task_files import has_only_embedded_tasks, task_folders
from bytelatent.models.config import ModelConfig
from bytelatent.parallel.layout import Layout
from bytelatent.parallel.stages import Pipeline
from bytelatent.pretrained.base import Pretrained
from bytelatent.run.folder_checks import check_folder, check_retention
from bytelatent.run.missing_data import fetching_advice
from bytelatent.system.plugins import Plugin
from bytelatent.system.run_folder import RunFolder


@dataclass(frozen=True)
class Preflight:
    """A run of which all is known that can be before it has a device."""

    config: RunConfig
    """With the global batch and the number of steps fixed."""
    layout: Layout
    pipeline: Pipeline
    folder: RunFolder
    corpus: Corpus
    plugins: Sequence[Plugin]
    manifest: Manifest
    """For this run's checkpoints, at the step from which it goes on."""
    resumes: Checkpoint | None
    saved: Manifest | None
    """Of that checkpoint."""
    damaged: dict[int, str]
    """The later checkpoints, by step, which are to be set aside."""
    branch_point: BranchPoint | None = None
    changes: Sequence[Change] = ()
    """To what is learned, since the checkpoint."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """A source's old name -> its new one."""
    plan: Plan | None = None
    """The order of the examples, in a run that reads such and not packed text."""
    reward: Callable[..., Any] | None = None
    """The function that was passed to the `Trainer` under this name."""
    pretrained_parts: Mapping[str, Pretrained] = field(default_factory=dict)
    """A submodule's name -> the model that it starts as."""
    seconds_spent: float = 0.0
    """On training those."""
    fills_weights: bool = True
    """False where their values do not matter, as on the emulated GPU."""

    @property
    def plugin_copies(self) -> list[Path]:
        return [plugin.record.copy_in(self.folder.path) for plugin in self.plugins]

    @property
    def is_branching(self) -> bool:
        """It goes on from its parent's checkpoint, and has saved none of its own yet."""
        return (
            self.branch_point is not None and self.branch_point.manifest.step == self.manifest.step
        )

    def keep_branch_point(self) -> None:
        """Gives a new branch its parent's checkpoint, which the parent may then prune."""
        if self.branch_point:
            self.branch_point.keep_in(self.folder)

    def with_manifest(self, **changes: object) -> Self:
        return replace(self, manifest=self.manifest.model_copy(update=changes))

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
    plugins = load_run_plugins(config.plugins, config.dump_dir)
    check_registered(config)

    folder = RunFolder.at(config.dump_dir)
    checkpoint, damaged = CheckpointStore(folder.checkpoints).newest_sound(find_damage)
    check_folder(folder, checkpoint.manifest if checkpoint else None)
    branch_point = find_branch_point(config.branch_from, config.dump_dir)
    if branch_point and checkpoint is None:
        checkpoint = branch_point.checkpoint
        branch_point.parent.check_same_kind_of_gpu()
        if cause := find_damage(checkpoint):
            raise checkpoint.damaged(cause)
    saved = follow_moves(checkpoint.manifest, config) if checkpoint else None
    _check_watchers(config, ranks)
    corpus = _find_corpus(config, checkpoint)
    _check_evaluation(config, corpus.tokenizer)

    arrangement = arrange(_as_the_run_began(config, saved), ranks)
    config = with_steps_for_tokens(arrangement.config, ranks, saved)
    run = Preflight(
        config,
        arrangement.layout,
        arrangement.pipeline,
        folder,
        corpus,
        plugins,
        manifest=_first_manifest(config, corpus.tokenizer, plugins, saved),
        resumes=checkpoint,
        saved=saved,
        damaged=damaged,
        branch_point=branch_point,
    )
    for resolver in RESOLVERS.among(config.features):
        run = resolver(run)
    run = run.with_manifest(config=run.config.model_dump())
    if saved is None:
        return run
    if run.is_branching:
        return replace(run, changes=check_branch(saved, run.manifest, run.config))
    changes = check_resume(saved, run.manifest, run.config, run.renamed)
    return replace(run, changes=changes + check_retention(folder, saved, run.config))


def complete_model(config: RunConfig, tokenizer: Tokenizer) -> ModelConfig:
    """With the size of the vocabulary and the longest context filled in."""
    vocab_size = config.model.vocab_size
    if vocab_size is not None and vocab_size < tokenizer.ids_in_use:
        remedy = "Use a tokenizer that fits" if config.init_from else "Raise it, or set it to null"
        raise UserError(
            f"model.vocab_size={vocab_size} is smaller than the tokenizer's "
            f"{tokenizer.ids_in_use} tokens. {remedy}."
        )
    return config.model.completed(tokenizer.vocab_size, config.data.seq_len)


def check_own_tasks(config: RunConfig) -> None:
    """Or a mistake in their settings or rows would show only at the first evaluation.

    It stands apart because it takes seconds, to import lm-eval.
    """
    tasks = config.eval.harness.tasks if config.eval.enabled else []
    can_score = config.model.network.gives_likelihoods
    if tasks and not (can_score and has_only_embedded_tasks(config.eval)):
        from bytelatent.evaluation.tasks import check_tasks

        check_tasks(config.eval, can_score)


def _as_the_run_began(config: RunConfig, saved: Manifest | None) -> RunConfig:
    """Keys that are unset keep the values that they got when the run started."""
    data = config.data
    if saved and data.global_batch_size is None:
        rows = saved.config["data"]["global_batch_size"]
        data = data.model_copy(update={"global_batch_size": rows})
    objective = config.objective.settled(saved.config.get("objective") if saved else None)
    return config.model_copy(update={"data": data, "objective": objective})


def _first_manifest(
    config: RunConfig, tokenizer: Tokenizer, plugins: Sequence[Plugin], saved: Manifest | None
) -> Manifest:
    """The features then complete it, and the config goes in last."""
    return Manifest(
        step=saved.step if saved else 0,
        tokens=saved.tokens if saved else 0,
        model=complete_model(config, tokenizer),
        tokenizer=tokenizer.name,
        tokenizer_fingerprint=tokenizer.fingerprint,
        add_bos=config.data.add_bos,
        config={},
        base=saved.base if saved else None,
        reference=saved.reference if saved else None,
        plugins=[plugin.record for plugin in plugins],
    )


def _check_watchers(config: RunConfig, ranks: int) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(config.logging, package) and importlib.util.find_spec(package) is None:
            raise UserError(f"logging.{package} needs its package: pip install {package}")
    if config.profiling.run and max(config.profiling.ranks or [0]) >= ranks:
        raise UserError(f"profiling.ranks counts from 0, and the run has {ranks} rank(s).")


def _check_evaluation(config: RunConfig, tokenizer: Tokenizer) -> None:
    if not config.eval.enabled:
        return
    task_folders(config.eval)
    if config.eval.harness.tasks and config.eval.harness.apply_chat_template:
        check_has_template(tokenizer)


def _find_corpus(config: RunConfig, checkpoint: Checkpoint | None) -> Corpus:
    data, template = config.data, config.data.chat_template
    is_a_file = template and template not in NAMED_TEMPLATES
    is_gone = is_a_file and not Path(str(template)).expanduser().exists()
    if is_gone and checkpoint and checkpoint.manifest.config["data"]["chat_template"] == template:
        data = data.model_copy(update={"chat_template": str(checkpoint.template_file)})
    chats = config.objective.reads != "text"
    tokenizer = _inherited_tokenizer(config, checkpoint)
    try:
        return Corpus.find(data, tokenizer, chats)
    except UserError as error:
        raise UserError(f"{error}{fetching_advice(data)}") from None


def _inherited_tokenizer(config: RunConfig, checkpoint: Checkpoint | None) -> Tokenizer | None:
    """What a run started from may have been pruned since, so a resume uses its own copy."""
    if not (config.init_from and checkpoint):
        return starting_tokenizer(config)
    is_same = checkpoint.manifest.config["data"]["tokenizer"] == config.data.tokenizer.model_dump()
    return checkpoint.tokenizer() if is_same else None
