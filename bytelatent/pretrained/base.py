"""What every kind of stored model offers."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from bytelatent.checkpoint.store import Manifest
from bytelatent.core.errors import UserError
from bytelatent.core.schema import RewardToken
from bytelatent.data.config import TokenizerConfig
from bytelatent.data.corpus import config_tokenizer
from bytelatent.data.tokenizers import TEMPLATE_FILE, HuggingFaceTokenizer, Tokenizer
from bytelatent.models.config import ModelConfig

if TYPE_CHECKING:
    from torch import Tensor

    from bytelatent.pretrained.adapters import Adapters

_SAMPLE_BYTES = 2**16
# Fills tensors that bear our parameters' names. Of a sharded one, it reads this rank's part only.
Reader = Callable[[Mapping[str, "Tensor"]], None]


@dataclass(frozen=True)
class Pretrained:
    """Describing one needs neither torch nor its weights."""

    origin: str
    model: ModelConfig
    open_weights: Callable[[], Reader]
    """Fetches the weights, and checks what can be checked without reading them."""
    tokenizer_config: TokenizerConfig | None
    trained_with_bos: bool | None = None
    """None where the files do not say."""
    manifest: Manifest | None = None
    """If it is a checkpoint of ours."""
    token_ids: Mapping[str, Any] = field(default_factory=dict)
    """`eos_token_id` and the like, from a config.json."""
    chat_template: bytes | None = None
    """For a tokenizer that has no folder to keep it in."""
    files: Callable[[], list[Path]] = list
    """Those that tell its weights from others."""
    open_adapters: "Callable[[], Adapters] | None" = None
    """If it is another model with adapters, which `open_weights` merges."""
    carried: Callable[[], bytes | None] = lambda: None
    """Parts that are not trained and not run, such as a vision tower, for an export to restore."""
    open_tokenizer: Callable[[], Tokenizer] | None = None
    """If its files lie in more places than `tokenizer_config` names, as an adapter's do."""
    open_draft_layers: "Callable[[int], Pretrained] | None" = None
    """Gives the same model with up to so many of the MTP modules in its files, which it lacks."""

    def with_mtp(self, depth: int) -> "Pretrained":
        """With as many predictions of further tokens as it has stored, up to `depth`."""
        if depth and self.open_draft_layers:
            whole = self.open_draft_layers(depth)
            return replace(self, model=whole.model, open_weights=whole.open_weights)
        mtp = self.model.mtp.model_copy(update={"depth": min(depth, self.model.mtp.depth)})
        return replace(self, model=self.model.model_copy(update={"mtp": mtp}))

    def fingerprint(self) -> str:
        """Of samples from all over its files, so that it takes a moment."""
        digest = xxhash.xxh3_64()
        for path in self.files():
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                for start in range(0, size, max(_SAMPLE_BYTES, size // 64)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
        return digest.hexdigest()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_config is None:
            raise UserError(
                f"{self.origin} has no tokenizer, which text needs. Add its tokenizer.json, "
                "or name one: data.tokenizer.name=<kind> data.tokenizer.path=<file>."
            )
        if self.open_tokenizer:
            tokenizer = self.open_tokenizer()
        else:
            tokenizer = config_tokenizer(self.tokenizer_config)
            if self.chat_template:
                tokenizer = type(tokenizer)(tokenizer.files | {TEMPLATE_FILE: self.chat_template})
        if tokenizer.ids_in_use > (self.model.vocab_size or 0):
            raise UserError(
                f"The tokenizer has {tokenizer.ids_in_use} tokens, but {self.origin} has only "
                f"{self.model.vocab_size}. Use the tokenizer that it was trained with."
            )
        return tokenizer

    @property
    def reward_token(self) -> RewardToken:
        """Where a reward model is read. Runs from before that was a key read the terminator."""
        objective = self.manifest.config.get("objective", {}) if self.manifest else {}
        if objective.get("name") != "orm":
            return "last"
        return objective.get("reward_token", "terminator")

    @property
    def add_bos(self) -> bool:
        """As in training where that is known. Otherwise as in lm-eval: if the tokenizer does."""
        if self.trained_with_bos is not None:
            return self.trained_with_bos
        return not isinstance(self.tokenizer, HuggingFaceTokenizer) or self.tokenizer.adds_bos

    @property
    def start_id(self) -> int:
        """Stands before a text that has no context. In training without BOS, an EOS did."""
        bos = self.tokenizer.bos_id
        return self.tokenizer.eos_id if bos is None or self.trained_with_bos is False else bos
