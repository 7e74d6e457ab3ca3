"""`bl.load`, and the model that it returns."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bytelatent.checkpoint.store import Checkpoint, CheckpointStore
from bytelatent.config.keys import validate
from bytelatent.core.errors import UserError
from bytelatent.core.run_folder import RunFolder
from bytelatent.core.seeds import derive_seed
from bytelatent.evaluation.config import EvalConfig, GeneratorConfig, TaskSpec
from bytelatent.evaluation.loading import load_text_model
from bytelatent.generation.sampling import Sampling
from bytelatent.generation.text_model import TextModel
from bytelatent.models.head import VocabularyHead
from bytelatent.parallel.world import World
from bytelatent.reporting.run import to_frame

if TYPE_CHECKING:
    from pandas import DataFrame


class LanguageModel:
    """A trained model, whole on one device. `bl.load` makes one."""

    def __init__(self, model: TextModel) -> None:
        self._model = model

    @torch.no_grad()
    def logits(self, token_ids: Tensor | Sequence[Sequence[int]]) -> Tensor:
        """[rows, length] -> [rows, length, vocabulary], in fp32."""
        decoder = self._model.decoder
        tokens = torch.as_tensor(token_ids, device=decoder.device)
        size = decoder.embedding.weight.shape[0]
        if tokens.ndim != 2 or not tokens.numel() or tokens.min() < 0 or tokens.max() >= size:
            raise UserError(f"logits takes [rows, length] token ids from 0 to {size - 1}.")
        positions = torch.arange(tokens.shape[1], device=decoder.device).expand_as(tokens)
        return decoder(tokens, positions, VocabularyHead.logits)

    def generate(
        self, prompts: Sequence[str], *, seed: int | None = None, **sampling: Any
    ) -> list[str]:
        """Each prompt's continuation.

        Takes `max_new_tokens`, `temperature`, `top_k`, `top_p` and `stop`. A seed repeats a sample.
        """
        if isinstance(prompts, str):
            raise UserError("generate takes a list of prompts. Put the one prompt in brackets.")
        seed = random.SystemRandom().getrandbits(63) if seed is None else seed
        seeds = [derive_seed(seed, "sample", number) for number in range(len(prompts))]
        return self._model.generate(prompts, validate(Sampling, sampling), seeds)

    def evaluate(
        self, tasks: Sequence[TaskSpec], *, data_dir: str | Path | None = None, **harness: Any
    ) -> "DataFrame":
        """A row for each figure of lm-eval's tasks. Takes the other keys of `eval.harness` too."""
        from bytelatent.evaluation.harness import run_harness

        settings = {"harness": {"tasks": tasks, **harness}, "data_dir": data_dir and str(data_dir)}
        world = World(self._model.decoder.device)
        rows = run_harness(self._model, validate(EvalConfig, settings), world)
        return to_frame(rows, ["task", "metric", "value"])


def load(path: str | Path) -> LanguageModel:
    """Loads a checkpoint, or a run folder's newest: in fp32 on a CPU, in bf16 on a GPU."""
    folder = Path(path).expanduser()
    checkpoint = CheckpointStore(RunFolder(folder).checkpoints).newest() or Checkpoint(folder)
    if not checkpoint.manifest_file.exists():
        raise UserError(f"{folder.absolute()} is not a checkpoint, or a run folder that has one.")
    return LanguageModel(load_text_model(checkpoint, GeneratorConfig(), World.alone().device))
