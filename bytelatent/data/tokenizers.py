"""Tokenizers. In all of them, text that looks like a special token stays text."""

import base64
import hashlib
import json
import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from bytelatent.core.byte_ids import FIRST_BYTE
from bytelatent.core.errors import UserError
from bytelatent.data.config import TokenizerName
from bytelatent.system.files import write_file
from bytelatent.system.hub import download, is_hub_name

if TYPE_CHECKING:
    import tokenizers

# How Llama 3 and Lingua cut text before merging. A tiktoken file does not record it.
TIKTOKEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MODEL_FILE, TEMPLATE_FILE = "tokenizer.model", "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_NAMING_TOKENS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_SETTINGS_FILES = (*_NAMING_TOKENS, "generation_config.json")
HF_FILES = ("tokenizer.json", *_SETTINGS_FILES, TOOL_TEMPLATE_FILE, TEMPLATE_FILE)


class Tokenizer(ABC):
    """Built from its files' contents, so workers and checkpoints get what the run started with."""

    name: ClassVar[TokenizerName]
    vocab_size: int
    bos_id: int | None
    eos_id: int

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self.origins: dict[str, str] = {}
        """File name -> where it was read from, for messages."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Adds no special tokens."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Leaves out special tokens."""

    def encode_with_specials(self, text: str) -> list[int]:
        """For text that is not the user's, such as a template's: special tokens count as such."""
        ids = {spelling: id_ for id_, spelling in self.specials.items()}
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, ids))})", text))
        return [t for part in parts for t in ([ids[part]] if part in ids else self.encode(part))]

    @cached_property
    def specials(self) -> dict[int, str]:
        """Id -> spelling."""
        spellings = {self.bos_id: "<|begin_of_text|>", self.eos_id: "<|end_of_text|>"}
        return {id_: spelling for id_, spelling in spellings.items() if id_ is not None}

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and so on -> its spelling."""
        ids = {"bos_token": self.bos_id, "eos_token": self.eos_id}
        return {name: self.specials[id_] for name, id_ in ids.items() if id_ is not None}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Finds the spelling of any special token."""
        return _any_of(self.specials.values())

    @cached_property
    def end_pattern(self) -> re.Pattern[str]:
        """Finds the spelling of any of the `end_ids`."""
        return _any_of(self.specials.get(id_, "") for id_ in self.end_ids)

    @cached_property
    def chat_templates(self) -> dict[str, tuple[str, str]]:
        """`default` and `tool_use` -> the template and its file. As in transformers, templates in
        files of their own replace all those in tokenizer_config.json."""
        templates = {}
        for name, file in (("default", TEMPLATE_FILE), ("tool_use", TOOL_TEMPLATE_FILE)):
            if content := self.files.get(file):
                text = content.decode("utf-8-sig", errors="replace")
                templates[name] = text, self.origins.get(file, file)
        if templates:
            return templates
        file = "tokenizer_config.json"
        listed = self.settings(file).get("chat_template") or {}
        if isinstance(listed, list):
            listed = {each["name"]: each["template"] for each in listed}
        named = listed if isinstance(listed, dict) else {"default": listed}
        return {name: (text, f"in {self.origins.get(file, file)}") for name, text in named.items()}

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates["default"][0] if "default" in self.chat_templates else None

    @property
    def ids_in_use(self) -> int:
        """The fewest rows that a model's embedding needs."""
        return self.vocab_size

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end a generated text."""
        generation = self.settings("generation_config.json") or self.settings("config.json")
        listed = generation.get("eos_token_id")
        others = listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys([self.eos_id, *(id_ for id_ in others if id_ is not None)]))

    @cached_property
    def pad_id(self) -> int | None:
        """That of the model's config.json, which exports keep."""
        return self.settings("config.json").get("pad_token_id")

    def settings(self, file: str = "tokenizer_config.json") -> dict[str, Any]:
        try:
            return dict(json.loads(self.files.get(file, b"{}")))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file} is not a JSON object ({error})") from None

    def encode_document(self, text: str, add_bos: bool, add_eos: bool) -> list[int]:
        tokens = self.encode(text)
        if add_bos and self.bos_id is not None:
            tokens.insert(0, self.bos_id)
        if add_eos:
            tokens.append(self.eos_id)
        return tokens

    def encode_to_array(self, text: str) -> NDArray[np.integer[Any]]:
        """`encode`, for the loader, to which a list of Python's integers is dead weight."""
        return np.frombuffer(array("i", self.encode(text)), np.int32)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, wherever their files lie."""
        vocabulary = self.files.get(HF_FILES[0]) or self.files.get(MODEL_FILE, b"")
        facts = f"{self.name} {self.bos_id} {self.eos_id} ".encode()
        return hashlib.sha256(facts + vocabulary).hexdigest()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_file(folder / name, content)

    @property
    def reads_bytes(self) -> bool:
        """As `ByteTokenizer` does, which an export turns into another kind."""
        return self.encode("aé") == [byte + FIRST_BYTE for byte in "aé".encode()]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files,), {"origins": self.origins}


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class ByteTokenizer(Tokenizer):
    name = "bytes"
    vocab_size, bos_id, eos_id = FIRST_BYTE + 256, 1, 2

    @property
    def ranks(self) -> dict[bytes, int]:
        return {bytes([byte]): byte + FIRST_BYTE for byte in range(256)}

    def encode(self, text: str) -> list[int]:
        return [byte + FIRST_BYTE for byte in text.encode(errors="surrogateescape")]

    def encode_to_array(self, text: str) -> NDArray[np.integer[Any]]:
        content = np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
        return content.astype(np.int32) + FIRST_BYTE

    def decode(self, tokens: Sequence[int]) -> str:
        ordinary = (t - FIRST_BYTE for t in tokens if FIRST_BYTE <= t < self.vocab_size)
        return bytes(ordinary).decode(errors="replace")


class TiktokenTokenizer(Tokenizer):
    """A file of ranks, followed by 256 special ids of which the first two are BOS and EOS."""

    name = "tiktoken"
    _SLICE_CHARACTERS = 400_000  # the pattern's engine overflows its stack on much longer runs

    def __init__(self, files: dict[str, bytes]) -> None:
        import tiktoken

        super().__init__(files)
        lines = files[MODEL_FILE].decode("utf-8-sig").splitlines()
        pairs = (line.split() for line in lines if line.strip())
        self.ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        if sorted(self.ranks.values()) != list(range(len(self.ranks))):
            raise ValueError("its ranks do not count up from 0")
        if any(bytes([byte]) not in self.ranks for byte in range(256)):
            raise ValueError("it lacks some of the 256 single bytes")
        self.bos_id, self.eos_id = len(self.ranks), len(self.ranks) + 1
        self.vocab_size = len(self.ranks) + 256
        # It is never allowed. But with none, tiktoken would look for one at every character.
        specials = {"<|never|>": self.vocab_size}
        self._encoding = tiktoken.Encoding(
            self.name, pat_str=TIKTOKEN_PATTERN, mergeable_ranks=self.ranks, special_tokens=specials
        )

    @property
    def ids_in_use(self) -> int:
        return self.eos_id + 1

    def encode(self, text: str) -> list[int]:
        tokens = []
        for start in range(0, len(text), self._SLICE_CHARACTERS):
            tokens += self._encoding.encode_ordinary(text[start : start + self._SLICE_CHARACTERS])
        return tokens

    def encode_to_array(self, text: str) -> NDArray[np.integer[Any]]:
        if len(text) > self._SLICE_CHARACTERS:
            return super().encode_to_array(text)
        return self._encoding.encode_to_numpy(text, disallowed_special=())

    def decode(self, tokens: Sequence[int]) -> str:
        return self._encoding.decode([token for token in tokens if token < len(self.ranks)])


class SentencePieceTokenizer(Tokenizer):
    name = "sentencepiece"

    def __init__(self, files: dict[str, bytes]) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(files)
        self._model = SentencePieceProcessor(model_proto=files[MODEL_FILE])
        self.vocab_size, self.eos_id = self._model.vocab_size(), self._model.eos_id()
        self.bos_id = self._model.bos_id() if self._model.bos_id() >= 0 else None
        if self.eos_id < 0:
            raise ValueError("it has no end-of-text token")
        self.specials = {id_: self._model.id_to_piece(id_) for id_ in self.specials}

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._model.decode([token for token in tokens if token < self.vocab_size])


class HuggingFaceTokenizer(Tokenizer):
    name = "hf"

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        self._model = self.build()
        self._model.encode_special_tokens = True
        self.vocab_size = max(self._model.get_vocab().values()) + 1
        self.bos_id, eos_id = self._special_id("bos"), self._special_id("eos")
        if eos_id is None:
            raise ValueError("no tokenizer_config.json beside it names an eos_token")
        self.eos_id = eos_id
        added = self._model.get_added_tokens_decoder()
        self.specials = {id_: token.content for id_, token in added.items() if token.special}
        for name in _SETTINGS_FILES:  # a broken one fails now, not in the middle of some work
            self.settings(name)

    def build(self) -> "tokenizers.Tokenizer":
        """A new one, from tokenizer.json or else from SentencePiece's model."""
        import tokenizers

        from bytelatent.data.sentencepiece_json import from_sentencepiece

        if content := self.files.get(HF_FILES[0]):
            model = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        else:
            model = from_sentencepiece(self.files[MODEL_FILE])
        model.no_truncation()
        model.no_padding()
        added = self.settings().get("added_tokens_decoder", {})
        for id_ in sorted(set(map(int, added)) - model.get_added_tokens_decoder().keys()):
            token = {key: value for key, value in added[str(id_)].items() if key != "__type"}
            model.add_tokens([tokenizers.AddedToken(**token)])
            if model.token_to_id(token["content"]) != id_:
                raise ValueError(
                    f"tokenizer_config.json cannot give {token['content']} the id {id_}"
                )
        return model

    @property
    def adds_bos(self) -> bool:
        """Whether transformers' tokenizer of the same files does."""
        if HF_FILES[0] not in self.files:
            return self.settings().get("add_bos_token", True)
        return self._model.encode("a").ids[0] == self.bos_id

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        ids = {role: self._special_id(role) for role in ("bos", "eos", "pad", "unk")}
        known = ((role, id_) for role, id_ in ids.items() if id_ is not None and id_ >= 0)
        return {f"{role}_token": self._model.id_to_token(id_) or "" for role, id_ in known}

    def _special_id(self, role: str) -> int | None:
        for name in _NAMING_TOKENS:
            settings = self.settings(name)
            if f"{role}_token" in settings:
                token = settings[f"{role}_token"]
                text = token["content"] if isinstance(token, dict) else token
                return None if text is None else self._model.token_to_id(text)
            if (ids := settings.get(f"{role}_token_id")) is not None:
                return ids[0] if isinstance(ids, list) else ids
        return None

    def encode(self, text: str) -> list[int]:
        tokens = self._model.encode(text, add_special_tokens=False).ids
        # Unigram models hold special tokens as ordinary pieces too: cut through them.
        for special in self.specials.keys() & tokens:
            spelling = self.specials[special]
            if len(spelling) > 1 and spelling in text:
                first, *others = text.split(spelling)
                parts = [first, *(spelling[1:] + part for part in others)]
                parts = [*(part + spelling[0] for part in parts[:-1]), parts[-1]]
                return [token for part in parts for token in self.encode(part)]
        return tokens

    def encode_with_specials(self, text: str) -> list[int]:
        self._model.encode_special_tokens = False
        try:
            return self._model.encode(text, add_special_tokens=False).ids
        finally:
            self._model.encode_special_tokens = True

    def decode(self, tokens: Sequence[int]) -> str:
        return self._model.decode(list(tokens))


_KINDS: dict[TokenizerName, type[Tokenizer]] = {
    kind.name: kind
    for kind in (ByteTokenizer, TiktokenTokenizer, SentencePieceTokenizer, HuggingFaceTokenizer)
}


def load_tokenizer(name: TokenizerName, path: str | Path | None = None) -> Tokenizer:
    """`path` is the tokenizer's file or its folder. For `hf` it may be a hub name."""
    if name == "bytes" or path is None:
        return ByteTokenizer({})
    files = _find_files(name, Path(path).expanduser())
    try:
        tokenizer = _KINDS[name]({key: file.read_bytes() for key, file in files.items()})
    except Exception as error:  # the libraries raise anything, down to a bare Exception
        cause = str(error).partition("\n")[0][:200]
        raise UserError(
            f"Cannot read {path} as a {name} tokenizer: {cause}. "
            "Check data.tokenizer.path, and that data.tokenizer.name is the right kind "
            "(Llama 3's tokenizer.model is tiktoken; Llama 2's is sentencepiece)."
        ) from None
    tokenizer.origins = {key: str(file) for key, file in files.items()}
    return tokenizer


def download_tokenizer(hub_name: str) -> Path:
    return download(hub_name, [*HF_FILES, MODEL_FILE])


def _find_files(name: TokenizerName, path: Path) -> dict[str, Path]:
    if name == "hf" and path.suffix != ".json" and is_hub_name(str(path)):
        path = download_tokenizer(str(path))
    main_name = HF_FILES[0] if name == "hf" else MODEL_FILE
    if path.is_dir() and not (path / main_name).exists() and (path / MODEL_FILE).exists():
        main_name = MODEL_FILE
    main = path / main_name if path.is_dir() else path
    if not main.is_file():
        raise UserError(
            f"The {name} tokenizer file {main.absolute()} does not exist. "
            "Put it there, or set data.tokenizer.path."
        )
    # Beside a tokenizer.json, SentencePiece's model is kept only for exports: llama.cpp reads it.
    others = [*HF_FILES[1:], MODEL_FILE] if name == "hf" else [TEMPLATE_FILE]
    beside = {key: main.parent / key for key in others}
    return {main_name: main} | {key: file for key, file in beside.items() if file.is_file()}
