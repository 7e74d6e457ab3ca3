"""The `data` group."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from bytelatent.core.errors import UserError
from bytelatent.core.schema import Section

TokenizerName = Literal["bytes", "tiktoken", "sentencepiece", "hf"]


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


class DataConfig(Section):
    root_dir: str = "."
    """Folder that the sources are named from."""
    sources: dict[str, NonNegativeFloat] = {}
    """Folder or JSONL file -> weight, as shares of tokens."""
    batch_size: PositiveInt = 2
    """Rows per rank and forward pass."""
    global_batch_size: PositiveInt | None = None
    """Rows per update. Unset, batch_size times the ranks with which the run starts."""
    seq_len: PositiveInt = 2048
    """Tokens per row."""
    n_views: Annotated[int, Field(ge=2)] = 2
    """Shifted copies of each row: inputs, targets, then Batch.extras["later_targets"]."""
    add_bos: bool = True
    """Start each document with the tokenizer's BOS."""
    add_eos: bool = True
    """End each document with the tokenizer's EOS."""
    doc_masking: bool = False
    """Attention, positions and the loss stop at document boundaries."""
    load_async: bool = True
    """Tokenize in background processes."""
    num_workers: PositiveInt = 1
    """Background processes per rank. They never change the order."""
    prefetch_size: PositiveInt = 64
    """Batches that the workers may run ahead. It never changes the order."""
    tokenizer: TokenizerConfig = TokenizerConfig()

    @property
    def shares(self) -> dict[str, float]:
        """The sources that are in use, by name, with weights that sum to 1."""
        total = sum(self.sources.values())
        return {name: weight / total for name, weight in sorted(self.sources.items()) if weight}

    @model_validator(mode="after")
    def _check_mix(self) -> Self:
        if not any(self.sources.values()):
            raise ValueError(
                "data.sources has no source with a positive weight. "
                "Give one, as in 'data.sources={my_text.jsonl:1}'."
            )
        return self

    @property
    def rows_per_update(self) -> int:
        """In a run, `for_ranks` has fixed it."""
        return self.global_batch_size or self.batch_size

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
        return self.model_copy(update={"global_batch_size": rows, "batch_size": batch_size})
