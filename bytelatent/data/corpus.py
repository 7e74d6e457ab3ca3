"""Everything that a data config names, found and checked."""

import logging
from dataclasses import dataclass
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.data import embedded
from bytelatent.data.chat import ending_with_its_turns, with_template
from bytelatent.data.config import DataConfig, TokenizerConfig
from bytelatent.data.sources import Documents, Source, find_sources
from bytelatent.data.tokenizers import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)


def config_tokenizer(config: TokenizerConfig) -> Tokenizer:
    return load_tokenizer(config.name, embedded.tokenizer_path(config.path))


def with_tokens_of(config: DataConfig, tokenizer: Tokenizer) -> Tokenizer:
    """With those that the config adds."""
    if not config.adds_tokens:
        return tokenizer
    from bytelatent.data.tokenizer_json import with_added_tokens  # Few runs need its library.

    return with_added_tokens(tokenizer, config.added_tokens, config.added_special_tokens)


@dataclass(frozen=True)
class Corpus:
    sources: dict[str, Source]
    tokenizer: Tokenizer

    @classmethod
    def find(
        cls, config: DataConfig, tokenizer: Tokenizer | None = None, chats: bool = False
    ) -> "Corpus":
        """Reads no data. A missing source and a missing tokenizer are reported together."""
        problems = []
        try:
            sources = find_sources(config.source_names, config)
        except UserError as error:
            problems.append(str(error))
        try:
            tokenizer = with_tokens_of(config, tokenizer or config_tokenizer(config.tokenizer))
            if chats:
                tokenizer = ending_with_its_turns(with_template(tokenizer, config.chat_template))
        except UserError as error:
            problems.append(str(error))
        if problems or tokenizer is None:
            raise UserError("\n".join(problems))
        if config.add_bos and tokenizer.bos_id is None:
            raise UserError(
                f"data.add_bos is true, but {config.tokenizer.path} has no BOS token. "
                "Set data.add_bos=false."
            )
        for name, source in sources.items():
            if source.prepared.get("ids_of") not in (None, tokenizer.fingerprint):
                logger.warning(
                    "The source %s was tokenized with another file than data.tokenizer's.", name
                )
        return cls(sources, tokenizer)

    def training(
        self,
        vocab_size: int | None = None,
        rank: int = 0,
        ranks: int = 1,
        keeps_marks: bool = False,
    ) -> dict[str, Documents]:
        size = vocab_size or self.tokenizer.vocab_size
        return {
            name: each.open_training(size, rank, ranks, keeps_marks)
            for name, each in self.sources.items()
        }

    @property
    def marker(self) -> dict[str, Any] | None:
        """Describes what marked the bytes of all sources, if anything did."""
        first, *others = self.sources.values()
        for other in (other for other in others if other.marker != first.marker):
            raise UserError(
                f"The sources {first.name} and {other.name} are not patched alike. Prepare them "
                "in one command, or with the same entropy model and threshold."
            )
        return first.marker

    @property
    def held_out(self) -> list[Source]:
        return [source for source in self.sources.values() if source.has_validation]
