"""Generation token by token, for any number of rows."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from bytelatent.core.built_ins import DECODINGS
from bytelatent.core.transfers import Download
from bytelatent.generation.batching import Progress, batches_by_length, classes_by_length
from bytelatent.generation.compiled import compiled_steps
from bytelatent.generation.config import Sampling
from bytelatent.generation.continuous import ContinuousBatch
from bytelatent.generation.padded import PaddedBatch
from bytelatent.generation.rows import DecodingOptions, Row, Watch
from bytelatent.generation.sampling import choose, log_probs_of
from bytelatent.models.caches.prefixes import Prefix
from bytelatent.models.decoder import Decoder

# A GPU takes so many steps before the host waits to read their tokens. A row that has finished
# meanwhile wastes half as many on average.
_GPU_STEPS_PER_WAIT = 16


class _Batch(Protocol):
    rows: list[Row]
    logits: Tensor

    def feed(self, tokens: Tensor) -> None: ...

    def refill(self) -> None: ...


@DECODINGS.register("token_by_token")
@torch.inference_mode()
def decode(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    is_finished: Callable[[int], bool],
    vocab_size: int | None = None,
    watch: Watch | None = None,
    options: DecodingOptions | None = None,
) -> Iterator[dict[int, int]]:
    """Yields, step by step, the next token of each row that is running.

    `is_finished(row)` is asked after each of a row's tokens. Ids from `vocab_size` on are padding
    that the tokenizer lacks, and are never chosen. There are no drafts to `watch`.
    """
    options, config = options or DecodingOptions(), model.config
    limits = options.limits or [sampling.max_new_tokens] * len(prompts)
    rows = []
    for number, (prompt, seed, limit) in enumerate(zip(prompts, seeds, limits, strict=True)):
        room = config.context_length + 1 - len(prompt)  # The last token needs no position.
        rows.append(Row(number, list(prompt), random.Random(seed), min(limit, room)))
    run = _Run(model, sampling, is_finished, vocab_size, options)
    with compiled_steps(model):
        if config.short_context is None:
            yield from run.steps(rows)
        else:
            yield from _short_and_then_long(run, rows, config.short_context)


@dataclass(frozen=True)
class _Run:
    model: Decoder
    sampling: Sampling
    is_finished: Callable[[int], bool]
    vocab_size: int | None
    options: DecodingOptions

    def steps(self, rows: Sequence[Row]) -> Iterator[dict[int, int]]:
        rows = [row for row in rows if row.left > 0]
        progress = Progress(len(rows))
        for batch in self._batches(rows):
            batch.refill()
            while batch.rows:
                tokens, log_probs = self._take_steps(batch)
                yield from self._hand_out(batch.rows, tokens, log_probs)
                if any(row.left for row in batch.rows):
                    batch.feed(tokens[-1])
                progress.add(sum(not row.left for row in batch.rows))
                batch.refill()

    def _batches(self, rows: Sequence[Row]) -> Iterator[_Batch]:
        model, max_tokens, memory = self.model, self.options.max_tokens, self.options.memory
        most = max((row.left for row in rows), default=0)
        lengths = [len(row.prompt) + most for row in rows]
        if not model.config.network.packs_prompts:
            for numbers in batches_by_length(lengths, max_tokens, reports_progress=False):
                yield PaddedBatch(model, [rows[number] for number in numbers])
            return

        if model.config.short_context is not None:
            memory = None  # The keys of a text would not hold once it has grown long.
        openings: list[Prefix | None] = [None] * len(rows)
        if memory is not None:
            openings = memory.keep_only_prefixes_of([row.prompt for row in rows])
            max_tokens -= memory.room
        for numbers in classes_by_length(lengths, max_tokens):
            own_rows, own_openings = [rows[n] for n in numbers], [openings[n] for n in numbers]
            yield ContinuousBatch(model, own_rows, own_openings, max_tokens, memory)

    def _take_steps(self, batch: _Batch) -> tuple[Tensor, Tensor | None]:
        """Tokens and any log-probabilities, [steps, rows and filler]. The last are not yet fed."""
        steps = min(_steps_per_wait(self.model), max(row.left for row in batch.rows))
        tokens: list[Tensor] = []
        log_probs = []
        idle = random.Random(0)  # for the rows whose tokens nobody will read
        for step in range(steps):
            if tokens:
                batch.feed(tokens[-1])
            logits = batch.logits[:, : self.vocab_size]
            streams = [row.stream if step < row.left else idle for row in batch.rows]
            streams += [idle] * (len(logits) - len(streams))
            tokens.append(choose(logits, self.sampling, streams))
            if self.options.on_log_prob is not None:
                log_probs.append(log_probs_of(tokens[-1], logits, self.sampling))
        return torch.stack(tokens), torch.stack(log_probs) if log_probs else None

    def _hand_out(
        self, rows: Sequence[Row], tokens: Tensor, log_probs: Tensor | None
    ) -> Iterator[dict[int, int]]:
        # As one tensor, so that the host waits once. float64 holds any id exactly.
        both = tokens[None].double()
        if log_probs is not None:
            both = torch.cat([both, log_probs[None].double()])
        results = Download(both).result()  # [ids and any log-probabilities, steps, rows]
        for step, ids in enumerate(results[0].long().tolist()):
            going = {place: row for place, row in enumerate(rows) if row.left}
            if not going:
                return
            if (on_log_prob := self.options.on_log_prob) is not None:
                chances = results[1, step].tolist()
                for place, row in going.items():
                    on_log_prob(row.number, chances[place])
            yield {row.number: ids[place] for place, row in going.items()}
            for place, row in going.items():
                row.tokens.append(ids[place])
                row.left = 0 if self.is_finished(row.number) else row.left - 1


def _steps_per_wait(model: Decoder) -> int:
    # A network that cannot pack its prompts reads each row's own bytes, and so waits anyway.
    runs_ahead = model.device.type == "cuda" and model.config.network.packs_prompts
    return _GPU_STEPS_PER_WAIT if runs_ahead else 1


def _short_and_then_long(run: _Run, rows: Sequence[Row], short: int) -> Iterator[dict[int, int]]:
    """LongRoPE rotates a text of more than `short` tokens differently, from its first token on.

    So a row stops where it grows long, and then waits to be read again.
    """
    beginnings = []
    for row in rows:
        most = min(row.left, short + 1 - len(row.prompt))
        beginnings.append(Row(row.number, row.prompt, row.stream, most))
    yield from run.steps(beginnings)

    for row, beginning in zip(rows, beginnings, strict=True):
        has_ended = bool(beginning.tokens) and run.is_finished(row.number)
        row.prompt = row.prompt + beginning.tokens
        row.left = 0 if has_ended else row.left - len(beginning.tokens)
    yield from run.steps(rows)
