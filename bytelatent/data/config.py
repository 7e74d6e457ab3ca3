"""The `data` group."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from bytelatent.core.errors import UserError
from bytelatent.core.schema import Section

TokenizerName = Literal["bytes", "tiktoken", "sentencepiece", "hf"]
TextUnit = Literal["file", "paragraph", "line", "bytes"]
Mix = dict[str, NonNegativeFloat]


class TokenizerConfig(Section):
    name: TokenizerName = "bytes"
    """Kind of tokenizer."""
    path: str | None = None
    """Its file. For hf, a tokenizer.json, its folder or a hub name."""

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.name == "bytes" and self.path:
            raise ValueError(
                "data.tokenizer.path is set, but the bytes tokenizer has no file. "
                "Set data.tokenizer.name to tiktoken, sentencepiece or hf, or the path to null."
            )
        if self.name != "bytes" and not self.path:
            raise ValueError(f"A {self.name} tokenizer needs a file. Set data.tokenizer.path.")
        return self


class ReadingConfig(Section):
    text_field: str | None = None
    """The field or column that holds a document. Unset, text or else content."""
    text_unit: TextUnit = "file"
    """What makes a document in a text file. Blank lines part paragraphs. bytes takes it raw."""
    max_record_mb: PositiveFloat = 64.0
    """A larger record is bad, and is not loaded. A long book has 5 MB."""
    max_bad_records: NonNegativeInt = 0
    """How many bad records a source may have. They are skipped and counted."""

    @property
    def text_fields(self) -> tuple[str, ...]:
        return (self.text_field,) if self.text_field else ("text", "content")


class SourcesConfig(ReadingConfig):
    root_dir: str = "."
    """Folder that the sources are named from. With hf://datasets, they are the hub's."""
    sources: Mix = {}
    """Folder, file or Megatron prefix -> weight, as shares of tokens."""
    split: Annotated[list[NonNegativeFloat], Field(min_length=2, max_length=3)] | None = None
    """Shares to train on, validate on and leave, as in 90,5,5, where there is no *.val.* file."""
    add_eos: bool = True
    """End each text with the tokenizer's EOS."""

    @field_validator("split", mode="before")
    @classmethod
    def _take_megatrons_spelling(cls, split: Any) -> Any:
        return split.split(",") if isinstance(split, str) else split

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.split and not any(self.split):
            raise ValueError("All shares of data.split are 0. Give some, as in 95,5.")
        return self


class ExamplesConfig(Section):
    chat_template: str | None = None
    """Post-training: a Jinja file, plain, or auto, which is plain if the tokenizer has none."""
    enable_thinking: bool | None = None
    """Post-training: the template's switch of that name. Unset, its default."""
    prompts_as_chat: bool = False
    """Post-training: a prompt that is plain text becomes the user's turn."""
    loss_on: Literal["all", "last"] = "all"
    """Post-training: which of the assistant's turns are supervised. Diffusion takes the last."""
    packing: bool = False
    """Post-training: fill each row with whole examples, which do not see each other."""
    pad_to_multiple: PositiveInt = 8
    """Post-training: without packing, a microbatch is padded to a multiple of this."""
    overlong: Literal["truncate", "drop"] = "truncate"
    """Post-training: what happens past seq_len. Pairs and RL's prompts are always dropped."""
    shuffle: bool = True
    """Post-training: give each epoch another order."""


class RampUpConfig(Section):
    rows: PositiveInt
    """Rows of the first update. The batch grows by so many at a time."""
    steps: PositiveInt
    """After which it is data.global_batch_size."""

    def increases_to(self, full_rows: int) -> int:
        """How often the batch grows. The last increase may be a smaller one."""
        return math.ceil(full_rows / self.rows) - 1


class DataConfig(ExamplesConfig, SourcesConfig):
    sources_after: dict[PositiveInt, Mix] = {}
    """Steps -> the mix that takes over after them, as in {9000: {web: 1, math: 1}}."""
    batch_size: PositiveInt = 2
    """Rows per rank and forward pass."""
    global_batch_size: PositiveInt | None = None
    """Rows per update. Unset, batch_size times the data ranks with which the run starts."""
    ramp_up: RampUpConfig | None = None
    """Starts with smaller updates, as in {rows: 32, steps: 1000}."""
    seq_len: PositiveInt = 2048
    """Tokens per row."""
    n_views: Annotated[int, Field(ge=2)] = 2
    """Shifted copies of each row: inputs, targets, then Batch.extras["later_targets"]."""
    add_bos: bool = True
    """Start each text with the tokenizer's BOS."""
    doc_masking: bool = False
    """Pretraining: attention, positions and the loss stop at documents' edges."""
    load_async: bool = True
    """Pretraining: tokenize in background processes."""
    num_workers: PositiveInt = 1
    """With load_async, the processes per rank. They never change the order."""
    prefetch_size: PositiveInt = 64
    """With load_async, batches that they may run ahead. It never changes the order."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    added_tokens: list[Annotated[str, Field(min_length=1)]] = []
    """Texts that each become one new token. With init_from, a row starts as its pieces' mean."""
    added_special_tokens: list[Annotated[str, Field(min_length=1)]] = []
    """The same for markers, which a chat template can write and users' text cannot."""

    @field_validator("sources_after", mode="before")
    @classmethod
    def _take_a_reset(cls, schedule: Any) -> Any:
        return {} if schedule is None else schedule

    @property
    def adds_tokens(self) -> bool:
        return bool(self.added_tokens or self.added_special_tokens)

    @property
    def source_names(self) -> list[str]:
        """Of those that are in use at any step."""
        mixes = (self.sources, *self.sources_after.values())
        return sorted({name for mix in mixes for name, weight in mix.items() if weight})

    def shares_after(self, batches: int) -> dict[str, float]:
        """The sources that are in use, by name, with weights that sum to 1."""
        changes = [step for step in self.sources_after if step <= batches]
        mix = self.sources_after[max(changes)] if changes else self.sources
        total = sum(mix.values())
        return {name: weight / total for name, weight in sorted(mix.items()) if weight}

    @model_validator(mode="after")
    def _check_mixes(self) -> Self:
        later = {f"sources_after.{step}": mix for step, mix in self.sources_after.items()}
        for key, mix in ({"sources": self.sources} | later).items():
            if not any(mix.values()):
                raise ValueError(
                    f"data.{key} has no source with a positive weight. "
                    f"Give one, as in 'data.{key}={{my_text.jsonl:1}}'."
                )
        return self

    @property
    def rows_per_update(self) -> int:
        """In a run, `for_ranks` has fixed it."""
        return self.global_batch_size or self.batch_size

    def rows_after(self, batches: int) -> int:
        """Of the update that follows so many."""
        full, ramp = self.rows_per_update, self.ramp_up
        if ramp is None or batches >= ramp.steps:
            return full
        return ramp.rows * (1 + ramp.increases_to(full) * batches // ramp.steps)

    def rows_in(self, batches: int) -> int:
        """Of the first so many updates together."""
        full, ramp = self.rows_per_update, self.ramp_up
        if ramp is None:
            return batches * full
        ramping, increases = min(batches, ramp.steps), ramp.increases_to(full)
        # A ramp has few increases and many steps, so count the updates that each increase is in.
        starts = (math.ceil(n * ramp.steps / increases) for n in range(1, increases + 1))
        added = sum(max(0, ramping - start) for start in starts)
        return ramp.rows * (ramping + added) + (batches - ramping) * full

    def lanes_after(self, batches: int, first: int) -> list[int]:
        """That update's. They take turns, from the `first` on."""
        return [(first + row) % self.rows_per_update for row in range(self.rows_after(batches))]

    def for_ranks(self, ranks: int) -> Self:
        """Fixes the global batch, and checks that it divides into whole microbatches."""
        rows = self.global_batch_size or self.batch_size * ranks
        if rows % ranks:
            below = rows - rows % ranks
            nearest = " or ".join(str(n) for n in (below, below + ranks) if n)
            raise UserError(
                f"data.global_batch_size={rows} does not divide among {ranks} ranks. "
                f"Use {nearest} rows, or a number of ranks that divides {rows}."
            )
        per_rank = rows // ranks
        batch_size = min(self.batch_size, per_rank)
        if per_rank % batch_size:
            fitting = max(n for n in range(1, batch_size) if per_rank % n == 0)
            raise UserError(
                f"data.global_batch_size={rows} gives each of {ranks} rank(s) {per_rank} rows, "
                f"which data.batch_size={batch_size} does not divide. "
                f"Use data.batch_size={fitting}, or a global batch that is a multiple of "
                f"{ranks * batch_size}."
            )
        if self.ramp_up and (self.ramp_up.rows > rows or self.ramp_up.rows % (ranks * batch_size)):
            raise UserError(
                f"data.ramp_up.rows={self.ramp_up.rows} must be at most the {rows} rows of a full "
                f"update, and a multiple of data.batch_size={batch_size} x {ranks} data rank(s)."
            )
        return self.model_copy(update={"global_batch_size": rows, "batch_size": batch_size})
