"""`bl.load`, and the model that it returns."""

import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import torch
from torch import Tensor

from bytelatent.config.keys import validate
from bytelatent.core.errors import UserError
from bytelatent.core.schema import Weights
from bytelatent.core.seeds import derive_seed
from bytelatent.data.config import TokenizerConfig
from bytelatent.evaluation.config import EvalConfig, TaskSpec
from bytelatent.generation.config import GeneratorConfig, Sampling
from bytelatent.generation.conversation import Conversation
from bytelatent.generation.text_model import OnDraft, Prompt, TextModel
from bytelatent.models.head import VocabularyHead
from bytelatent.objectives.config import PrmConfig
from bytelatent.parallel.world import World
from bytelatent.posttrain.judging import outcome_rewards, step_rewards
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.loading import lay_out, load_decoder, with_text
from bytelatent.pretrained.locate import locate
from bytelatent.reporting.run import to_frame
from bytelatent.run.blt.cutting import patches_of
from bytelatent.run.blt.patches import Patches
from bytelatent.system.plugins import load_plugins

if TYPE_CHECKING:
    from pandas import DataFrame


class LanguageModel:
    """A trained model. `bl.load` makes one. If it is sharded, all ranks make the same calls.

    The methods that generate take `max_new_tokens`, `temperature`, `top_k`, `top_p`, `stop` and
    `end_tokens`, and for block diffusion `denoising`. A seed repeats a sample.
    """

    def __init__(self, stored: Pretrained, config: GeneratorConfig, world: World) -> None:
        self._stored, self._config = stored, config
        self._world = lay_out(stored, config, world)
        self._decoder = load_decoder(stored, config, self._world)

    def __repr__(self) -> str:
        size = sum(parameter.numel() for parameter in self._decoder.parameters())
        return f"<LanguageModel {self._stored.origin}: {size:,} parameters>"

    @cached_property
    def _model(self) -> TextModel:
        return with_text(self._decoder, self._stored, self._config)

    def logits(self, token_ids: Tensor | Sequence[Sequence[int]]) -> Tensor:
        """[rows, length] -> [rows, length, vocabulary], in fp32."""
        decoder = self._decoder
        decoder.config.check_has_logits()
        size, config = decoder.vocab_size, decoder.config
        try:
            tokens = torch.as_tensor(token_ids, device=decoder.device)
        except (TypeError, ValueError, RuntimeError):
            tokens = torch.empty(0)
        are_ids = tokens.ndim == 2 and tokens.numel() and not tokens.is_floating_point()
        if not are_ids or (tokens := tokens.long()).min() < 0 or tokens.max() >= size:
            raise UserError(f"logits takes [rows, length] token ids from 0 to {size - 1}.")
        if config.positions == "learned" and tokens.shape[1] > config.context_length:
            raise UserError(f"This model has {config.context_length} positions. Give fewer tokens.")
        positions = torch.arange(tokens.shape[1], device=decoder.device).expand_as(tokens)
        with torch.inference_mode():  # as in generating, with which FSDP's buffers are shared
            logits = decoder(tokens, positions, VocabularyHead.logits)
        return logits.clone()

    def generate(
        self, prompts: Sequence[Prompt], *, seed: int | None = None, **sampling: Any
    ) -> list[str]:
        """Each prompt's continuation. A prompt that is a list of messages gets a chat's reply."""
        if isinstance(prompts, str | bytes):
            raise UserError("generate takes a list of prompts. Put the one prompt in brackets.")
        return self._model.generate(
            prompts, validate(Sampling, sampling), self._seeds(seed, len(prompts))
        )

    def stream(
        self, prompt: Prompt, *, seed: int | None = None, on_draft: OnDraft = None, **sampling: Any
    ) -> Iterator[str]:
        """One prompt's continuation, in pieces of whole characters.

        A block-diffusion model calls `on_draft` after each pass, with its canvas as a list of
        (text, whether it was accepted).
        """
        [seed], settings = self._seeds(seed, 1), validate(Sampling, sampling)
        return self._model.stream(prompt, settings, seed, on_draft)

    def chat(
        self,
        *,
        system: str | None = None,
        history_turns: int | None = None,
        seed: int | None = None,
        **sampling: Any,
    ) -> Conversation:
        """A conversation through the tokenizer's template. Its `say` returns each reply."""
        self._model.encode_context([{"role": "user", "content": ""}])  # fails without a template
        [seed], settings = self._seeds(seed, 1), validate(Sampling, sampling)
        return Conversation(self._model, settings, seed, system, history_turns)

    def rewards(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> list[float]:
        """An outcome reward model's, for each prompt with its completion."""
        if (
            isinstance(prompts, str)
            or isinstance(completions, str)
            or len(prompts) != len(completions)
        ):
            raise UserError("rewards takes a list of prompts, and a list of as many completions.")
        return outcome_rewards(self._model, prompts, completions)

    def step_rewards(self, prompt: str, steps: Sequence[str]) -> list[float]:
        """A process reward model's probability that each step is right."""
        objective = self._stored.manifest.config["objective"] if self._stored.manifest else {}
        if isinstance(steps, str) or objective.get("name", "prm") != "prm":
            raise UserError("step_rewards takes a list of steps, and a model from +experiment=prm.")
        self._decoder.config.check_has_logits()
        return step_rewards(self._model, validate(PrmConfig, objective), prompt, steps)

    def patches(self, text: str | bytes, **patcher: Any) -> Patches:
        """How a BLT cuts a text. With keys of `model.blt.patcher`, how it would under those.

        For an entropy model by itself, give a `threshold`, or it is calibrated on this text.
        """
        return patches_of(self._model, text, patcher)

    def evaluate(
        self, tasks: Sequence[TaskSpec], *, data_dir: str | Path | None = None, **harness: Any
    ) -> "DataFrame":
        """A row for each figure of lm-eval's tasks. Takes the other keys of `eval.harness` too."""
        from bytelatent.evaluation.harness import run_harness

        settings = {"harness": {"tasks": tasks, **harness}, "data_dir": data_dir and str(data_dir)}
        by_task = run_harness(self._model, validate(EvalConfig, settings), self._world)
        return to_frame([row for rows in by_task for row in rows], ["task", "metric", "value"])

    def _seeds(self, seed: int | None, count: int) -> list[int]:
        if seed is None:
            seed = self._world.gather(random.SystemRandom().getrandbits(63))[0]
        return [derive_seed(seed, "sample", number) for number in range(count)]


def load(
    path: str | Path,
    *,
    tokenizer: Mapping[str, Any] | None = None,
    plugins: Sequence[str | Path] = (),
    weights: Weights = "last",
    **generator: Any,
) -> LanguageModel:
    """Loads a run folder's newest checkpoint, one checkpoint, a Hugging Face folder or hub name,
    or a Lingua checkpoint: in fp32 on a CPU, in bf16 on a GPU.

    Takes `dtype`, `max_tokens`, `max_seqlen` and `draft_tokens`.
    `tokenizer`, with `name` and `path`, replaces the model's own.
    With `tp_size`, `ep_size` or `fsdp_type="full_shard"`, all ranks call this, and share a model.
    `plugins` are the files that register the model's own parts. No other file is ever run.
    `weights="average"` takes the running average of a run that kept one.
    """
    if isinstance(plugins, str | Path):
        raise UserError(f"plugins takes a list of files, as in plugins=[{str(plugins)!r}].")
    if weights not in get_args(Weights):
        raise UserError(f'weights is "last" or "average", not {weights!r}.')
    load_plugins(plugins)
    stored = locate(path, validate(TokenizerConfig, tokenizer) if tokenizer else None, weights)
    config = validate(GeneratorConfig, generator)
    is_shared = config.tp_size * config.ep_size > 1 or config.fsdp_type == "full_shard"
    return LanguageModel(stored, config, World.join() if is_shared else World.alone())
