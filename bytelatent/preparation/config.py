"""What apps.prepare makes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from bytelatent.core.schema import Section
from bytelatent.data.config import ReadingConfig, TokenizerConfig
from bytelatent.models.blt.config import PatcherConfig


class NewTokenizerConfig(Section):
    path: str
    """The tiktoken file to write. One that exists is used as it is."""
    ranks: Annotated[int, Field(ge=256)] | None = None
    """Train one of this many tokens, on the sources."""
    sample_mb: PositiveFloat = 200.0
    """Text to train it on, in equal parts from each source."""
    fetch: str | None = None
    """Or download one: llama3, or a URL such as hf://org/model/tokenizer.model."""

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if (self.ranks is None) == (self.fetch is None):
            raise ValueError("Set one of new_tokenizer.ranks and new_tokenizer.fetch.")
        return self


class PreparationConfig(ReadingConfig):
    sources: list[str] = []
    """Presets (dclm, fineweb_edu, fineweb_edu_10bt), files, folders, or hf://datasets/org/name/glob."""
    root_dir: str = "data/shuffled"
    """Each source becomes a folder in it, as data.root_dir expects."""
    max_files: PositiveInt | None = None
    """Take only this many of each source's files, at random."""
    seed: int = 42
    """Decides the shuffle, the held-out documents and the choice of files."""
    validation_documents: NonNegativeInt = 10_000
    """Held out of each source, but at most a twentieth of it."""
    shards: PositiveInt | None = None
    """Files for each source. Unset, one for each 256 MB of text, up to 1,024."""
    format: Literal["jsonl", "megatron"] = "jsonl"
    """megatron tokenizes, into .bin and .idx pairs."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    """Counts the tokens, and makes Megatron's."""
    new_tokenizer: NewTokenizerConfig | None = None
    """Makes a tokenizer first, which takes the place of `tokenizer`."""
    patcher: PatcherConfig | None = None
    """Marks a BLT's patches in Megatron files of bytes. It has the keys of model.blt.patcher."""
    entropy_model: str | None = None
    """That the patcher consults: a model from +experiment=blt_entropy, or a BLT."""
    add_bos: bool = True
    """megatron: start each document with BOS."""
    add_eos: bool = True
    """megatron: end each document with EOS."""
    processes: PositiveInt | None = None
    """On each machine. Unset, up to one for each core; under SLURM, launcher.cpus_per_gpu."""
    buffer_mb: PositiveFloat = 128.0
    """Text that each process holds in memory. It never changes the result."""

    @model_validator(mode="before")
    @classmethod
    def _imply_patching(cls, values: Any) -> Any:
        if isinstance(values, dict) and (values.get("patcher") or values.get("entropy_model")):
            return {"format": "megatron"} | values | {"patcher": values.get("patcher") or {}}
        return values

    @model_validator(mode="after")
    def _check_patching(self) -> Self:
        if self.text_unit == "bytes":
            raise ValueError("Raw files are not prepared. Train on them with data.text_unit=bytes.")
        if self.patcher is None:
            return self
        if self.format != "megatron" or self.final_tokenizer.name != "bytes":
            raise ValueError("Patches need format=megatron and the bytes tokenizer.")
        if self.patcher.needs_entropies != bool(self.entropy_model):
            raise ValueError(
                "The rules global, monotonic and combined, and no other, need an entropy_model."
            )
        return self

    @model_validator(mode="after")
    def _check_work(self) -> Self:
        if not self.sources and not (self.new_tokenizer and self.new_tokenizer.fetch):
            raise ValueError(
                "There is nothing to prepare. Name sources, as in 'sources=[my_texts]'."
            )
        if self.new_tokenizer and self.tokenizer.path:
            raise ValueError("tokenizer and new_tokenizer both name one. Take one of them away.")
        return self

    @property
    def final_tokenizer(self) -> TokenizerConfig:
        new = self.new_tokenizer
        return TokenizerConfig(name="tiktoken", path=new.path) if new else self.tokenizer
