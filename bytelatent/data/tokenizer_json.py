"""Any of our tokenizers in the format of Hugging Face's library, to which tokens can be added."""

import json
from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models

from bytelatent.core.errors import UserError
from bytelatent.data import tokenizers as ours
from bytelatent.data.bpe import byte_characters, byte_level_splitter
from bytelatent.data.sentencepiece_json import from_sentencepiece, merges_of

SAMPLE = "The 12345 naïve cafés—世界!\n\n    def f(x):\n\treturn x  + 1  # it's OK 😀"


def as_tokenizer_json(tokenizer: ours.Tokenizer) -> tokenizers.Tokenizer:
    if isinstance(tokenizer, ours.HuggingFaceTokenizer):
        model = tokenizer.build()
    elif isinstance(tokenizer, ours.SentencePieceTokenizer):
        model = from_sentencepiece(tokenizer.files[ours.MODEL_FILE])
    else:
        model = _from_ranks(tokenizer)
    if model.encode(SAMPLE, add_special_tokens=False).ids != tokenizer.encode(SAMPLE):
        raise UserError(
            f"This {tokenizer.name} tokenizer has settings that tokenizer.json cannot express. "
            "Convert it, and pass it as data.tokenizer.name=hf data.tokenizer.path=<folder>."
        )
    return model


def with_added_tokens(
    tokenizer: ours.Tokenizer, ordinary: Sequence[str], special: Sequence[str]
) -> ours.Tokenizer:
    """The new ones get the next ids, in order. A tokenizer that has them all stays as it is."""
    model = as_tokenizer_json(tokenizer)
    known = {token.content: token.special for token in model.get_added_tokens_decoder().values()}
    wanted = dict.fromkeys(ordinary, False) | dict.fromkeys(special, True)
    for text in ordinary:
        if known.get(text) or wanted[text]:
            raise UserError(f"data.added_tokens: {text} is a special token. Take it off that list.")
    if wanted.items() <= known.items():
        return tokenizer
    for text, is_special in wanted.items():
        if known.get(text) != is_special:
            _add(model, text, is_special)

    files = tokenizer.files | {"tokenizer.json": model.to_str().encode()}
    if not isinstance(tokenizer, ours.HuggingFaceTokenizer):
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        names = {role: id_ if id_ is None else model.id_to_token(id_) for role, id_ in ids.items()}
        files["tokenizer_config.json"] = json.dumps(names).encode()
    grown = ours.HuggingFaceTokenizer(files)
    grown.origins = tokenizer.origins
    return grown


def _add(model: tokenizers.Tokenizer, text: str, is_special: bool) -> None:
    key = "data.added_special_tokens" if is_special else "data.added_tokens"
    taken = model.token_to_id(text)
    model.add_tokens([tokenizers.AddedToken(text, special=is_special, normalized=False)])
    # A byte-level vocabulary spells single bytes with letters such as é, and its decoder takes
    # them for those bytes in an added token too.
    decoded = model.decode(
        model.encode(text, add_special_tokens=False).ids, skip_special_tokens=False
    )
    if decoded.strip() != text.strip():
        raise UserError(
            f"{key}: this tokenizer would decode the token {text} as {decoded}, here and in "
            "transformers. Take it off that list."
        )
    if taken is not None and not is_special:
        raise UserError(f"{key}: {text} is the token {taken} already. Take it off that list.")


def _from_ranks(tokenizer: ours.Tokenizer) -> tokenizers.Tokenizer:
    """For the tokenizers whose tokens are strings of bytes."""
    assert isinstance(tokenizer, ours.TiktokenTokenizer | ours.ByteTokenizer)
    characters = byte_characters()
    ranks = {"".join(characters[b] for b in token): rank for token, rank in tokenizer.ranks.items()}
    names = tokenizer.specials
    special_ids = sorted(set(range(tokenizer.vocab_size)) - set(ranks.values()))
    specials = {names.get(id_, f"<|reserved_{id_}|>"): id_ for id_ in special_ids}
    # Like tiktoken, take a word that is a token whole, whatever the merges would make of it.
    model = tokenizers.Tokenizer(models.BPE(ranks | specials, merges_of(ranks), ignore_merges=True))
    model.pre_tokenizer, model.decoder = byte_level_splitter(), decoders.ByteLevel()
    model.add_special_tokens(list(specials))
    return model
