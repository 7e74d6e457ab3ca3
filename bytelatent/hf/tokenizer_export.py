"""Any of our tokenizers as a tokenizer.json, which AutoTokenizer loads without our code."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, processors

from bytelatent.core.errors import UserError
from bytelatent.core.files import write_file, write_json
from bytelatent.data import tokenizers as ours
from bytelatent.data.bpe import byte_characters, byte_level_splitter
from bytelatent.data.sentencepiece_json import from_sentencepiece, merges_of

QWEN2 = ("qwen2", "qwen2_moe")  # for which AutoTokenizer ignores tokenizer.json's splitting
SAMPLE = "The 12345 naïve cafés—世界!\n\n    def f(x):\n\treturn x  + 1  # it's OK 😀"


def export_tokenizer(tokenizer: ours.Tokenizer, add_bos: bool, folder: Path) -> None:
    settings: dict[str, Any] = {}
    if template := tokenizer.files.get(ours.TEMPLATE_FILE):
        write_file(folder / ours.TEMPLATE_FILE, template)
    if isinstance(tokenizer, ours.HuggingFaceTokenizer):
        model = tokenizer.build()
        settings = tokenizer.settings("special_tokens_map.json") | tokenizer.settings()
    elif isinstance(tokenizer, ours.SentencePieceTokenizer):
        model = from_sentencepiece(tokenizer.files[ours.MODEL_FILE])
    else:
        model = _from_ranks(tokenizer)
    if model.encode(SAMPLE, add_special_tokens=False).ids != tokenizer.encode(SAMPLE):
        raise UserError(
            f"This {tokenizer.name} tokenizer has settings that tokenizer.json cannot express. "
            "Convert it, and pass it as data.tokenizer.name=hf data.tokenizer.path=<folder>."
        )
    bos = None if tokenizer.bos_id is None else model.id_to_token(tokenizer.bos_id)
    add_bos = add_bos and bos is not None
    if model.encode("").ids != [tokenizer.bos_id] * add_bos:
        model.post_processor = processors.TemplateProcessing(
            single=[bos] * add_bos + ["$A"],
            pair=[bos] * add_bos + ["$A", "$B:1"],
            special_tokens=[(bos, tokenizer.bos_id)] * add_bos,
        )
    model.save(str(folder / "tokenizer.json"))
    for key in ("auto_map", "add_bos_token", "add_eos_token"):  # tokenizer.json has the last word
        settings.pop(key, None)
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos,
        "eos_token": model.id_to_token(tokenizer.eos_id),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_json(folder / "tokenizer_config.json", settings)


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


def splits_like_qwen(tokenizer: ours.Tokenizer) -> bool:
    """Whether text keeps its tokens under Qwen's rules, which cut numbers into digits."""
    content = tokenizer.files.get("tokenizer.json", b"")
    is_qwens = b'"NFC"' in content and rb"\\p{N}|" in content
    return is_qwens or isinstance(tokenizer, ours.ByteTokenizer)
