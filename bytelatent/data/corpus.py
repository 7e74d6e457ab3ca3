"""Everything that a data config names, found and checked."""

from dataclasses import dataclass

from bytelatent.core.errors import UserError
from bytelatent.data import embedded
from bytelatent.data.config import DataConfig, TokenizerConfig
from bytelatent.data.sources import Documents, SourceFiles, find_sources, open_documents
from bytelatent.data.tokenizers import Tokenizer, load_tokenizer


def config_tokenizer(config: TokenizerConfig) -> Tokenizer:
    return load_tokenizer(config.name, embedded.tokenizer_path(config.path))


@dataclass(frozen=True)
class Corpus:
    files: dict[str, SourceFiles]
    tokenizer: Tokenizer

    @classmethod
    def find(cls, config: DataConfig, tokenizer: Tokenizer | None = None) -> "Corpus":
        """Reads no data. A missing source and a missing tokenizer are reported together."""
        problems = []
        try:
            files = find_sources(config)
        except UserError as error:
            problems.append(str(error))
        try:
            tokenizer = tokenizer or config_tokenizer(config.tokenizer)
        except UserError as error:
            problems.append(str(error))
        if problems or tokenizer is None:
            raise UserError("\n".join(problems))
        if config.add_bos and tokenizer.bos_id is None:
            raise UserError(
                f"data.add_bos is true, but {config.tokenizer.path} has no BOS token. "
                "Set data.add_bos=false."
            )
        return cls(files, tokenizer)

    def training(self, rank: int = 0, ranks: int = 1) -> dict[str, Documents]:
        return {
            name: open_documents(name, files.training, rank, ranks)
            for name, files in self.files.items()
        }

    def validation(self) -> dict[str, Documents]:
        """Of the sources that have held-out files."""
        return {
            name: open_documents(name, files.validation)
            for name, files in self.files.items()
            if files.validation
        }
