"""What trained reward models say of texts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.errors import UserError
from bytelatent.core.protocols import Head
from bytelatent.data.config import DataConfig
from bytelatent.data.examples.encoding import Encoder, reward_ids
from bytelatent.data.examples.example import Example
from bytelatent.data.examples.loader import to_batch
from bytelatent.data.examples.shapes import demonstration
from bytelatent.data.formats.streams import BadRecord
from bytelatent.generation.batching import batches_by_length
from bytelatent.generation.text_model import Prompt, TextModel
from bytelatent.objectives.config import PrmConfig

Result = TypeVar("Result")


def outcome_rewards(
    model: TextModel, prompts: Sequence[Prompt], replies: Sequence[str]
) -> list[float]:
    """Each is read as the model's training pairs were. Too long a one loses its start."""
    if model.decoder.config.heads != "value":
        raise UserError("This is not an outcome reward model. +experiment=orm trains one.")
    encoder, exchanges = _encoder(model), []
    for prompt, reply in zip(prompts, replies, strict=True):
        fields = {
            "prompt": prompt if isinstance(prompt, str) else list(prompt),
            "completion": reply,
        }
        try:
            exchanges.append(demonstration(fields, encoder.config.prompts_as_chat))
        except BadRecord as problem:
            raise UserError(f"A prompt cannot be read: {problem}") from None
    longest = model.decoder.config.context_length
    examples = [Example(encoder.outcome(each).cells[-longest:]) for each in exchanges]
    return [values[0] for values in _read(model, examples, lambda head, x: head.values(x))]


def step_rewards(
    model: TextModel, config: PrmConfig, prompt: str, steps: Sequence[str]
) -> list[float]:
    """For each step, the probability that it is right."""
    ids = reward_ids(model.tokenizer, config.reward_tokens)
    record = {"prompt": prompt, "completions": list(steps), "labels": [True] * len(steps)}
    example = _encoder(model, config.placeholder).whole(record, [])
    if not 0 < len(example) <= (longest := model.decoder.config.context_length):
        raise UserError(f"Give at least one step, and at most {longest} tokens in all.")
    return _read(model, [example], lambda head, x: head.logits_of(x, ids).softmax(1)[:, 0])[0]


def _encoder(model: TextModel, placeholder: str = "") -> Encoder:
    reading = dict(model.reading)
    reward_token = reading.pop("reward_token", "last")
    config = DataConfig(sources={"": 1}, add_bos=model.add_bos, **reading)
    return Encoder(
        "steps", model.tokenizer, config, config.seq_len, placeholder, reward_token=reward_token
    )


def _read(
    model: TextModel, examples: Sequence[Example], read: Callable[[Head, Tensor], Tensor]
) -> list[list[float]]:
    results: dict[int, list[float]] = {}
    for numbers in batches_by_length(list(map(len, examples)), model.max_tokens):
        batch = to_batch({n: [examples[n]] for n in numbers}, len(examples[numbers[0]]))
        values = run(model, batch, lambda batch, head, hidden: read(head, batch.select(hidden)))
        counts = batch.loss_weights.count_nonzero(1).tolist()
        results.update(zip(numbers, (part.tolist() for part in values.split(counts)), strict=True))
    return [results[number] for number in range(len(examples))]


@torch.inference_mode()
def run(model: TextModel, batch: Batch, read: Callable[[Batch, Head, Tensor], Result]) -> Result:
    """A training batch, through a model that is held for inference."""
    batch = batch.to(model.decoder.device)
    masks = {"segment_ids": batch.segment_ids, "branch_ids": batch.branch_ids}
    return model.decoder(
        batch.tokens, batch.positions, partial(read, batch), **masks, **batch.model_inputs
    )
