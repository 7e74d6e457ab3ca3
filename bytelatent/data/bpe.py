"""Trains a byte-level BPE and writes it in tiktoken's format."""

import base64
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from bytelatent.data.tokenizers import TIKTOKEN_PATTERN


def byte_characters() -> list[str]:
    """The printable character by which Hugging Face's byte-level models spell each byte."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def byte_level_splitter() -> pre_tokenizers.PreTokenizer:
    """Cuts and spells text for a Hugging Face BPE as tiktoken would cut it."""
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(TIKTOKEN_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def train_bpe(texts: Iterable[str], ranks: int) -> bytes:
    """The contents of a tiktoken file with at most `ranks` tokens, the 256 bytes first."""
    characters = byte_characters()
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = byte_level_splitter()
    trainer = trainers.BpeTrainer(
        vocab_size=ranks, initial_alphabet=characters, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)

    # Ids follow the order of the merges, which is what a rank means.
    vocabulary = tokenizer.get_vocab()
    merged = sorted((token for token in vocabulary if len(token) > 1), key=vocabulary.__getitem__)
    byte_of = {character: byte for byte, character in enumerate(characters)}
    return b"".join(
        b"%s %d\n" % (base64.b64encode(bytes(byte_of[c] for c in token)), rank)
        for rank, token in enumerate(characters + merged)
    )
