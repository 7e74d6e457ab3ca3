"""Any of our tokenizers as a tokenizer.json, which AutoTokenizer loads without our code."""

from pathlib import Path
from typing import Any, TypeGuard

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

from bytelatent.data import tokenizers as ours
from bytelatent.data.tokenizer_json import as_tokenizer_json
from bytelatent.system.files import write_file, write_json

QWEN2 = ("qwen2", "qwen2_moe")  # for which AutoTokenizer ignores tokenizer.json's splitting
_GPT2 = "GPT2Tokenizer"


def export_tokenizer(
    tokenizer: ours.Tokenizer,
    add_bos: bool,
    folder: Path,
    model_type: str | None = None,
    pad_id: int | None = None,
) -> None:
    """`pad_id` takes the place of the tokenizer's own choice of padding."""
    settings: dict[str, Any] = {}
    model = as_tokenizer_json(tokenizer)
    if isinstance(tokenizer, ours.HuggingFaceTokenizer):
        settings = tokenizer.settings("special_tokens_map.json") | tokenizer.settings()
    bos = None if tokenizer.bos_id is None else model.id_to_token(tokenizer.bos_id)
    add_bos = add_bos and bos is not None
    if model.encode("").ids != [tokenizer.bos_id] * add_bos:
        model.post_processor = processors.TemplateProcessing(
            single=[bos] * add_bos + ["$A"],
            pair=[bos] * add_bos + ["$A", "$B:1"],
            special_tokens=[(bos, tokenizer.bos_id)] * add_bos,
        )
    write_file(folder / "tokenizer.json", model.to_str(pretty=True))
    _write_templates(tokenizer, folder)

    settings = _for_transformers_4_too(settings) | {
        "tokenizer_class": _class_of(model, settings.get("tokenizer_class"), model_type),
        "bos_token": bos,
        "eos_token": model.id_to_token(tokenizer.eos_id),
        "unk_token": settings.get("unk_token"),  # or GPT2Tokenizer would add one of its own
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        # tokenizer.json says the rest too, but llama.cpp looks for it here.
        "add_bos_token": add_bos,
        "add_eos_token": False,
        "added_tokens_decoder": _added_tokens(model),
    }
    if pad_id is not None:  # Naming an ordinary token would change how text is split.
        settings["pad_token"] = tokenizer.specials.get(pad_id)
    if isinstance(model.pre_tokenizer, pre_tokenizers.ByteLevel):
        settings["add_prefix_space"] = model.pre_tokenizer.add_prefix_space
    if _has_the_same_pieces(pieces := tokenizer.files.get(ours.MODEL_FILE), model):
        write_file(folder / ours.MODEL_FILE, pieces)
        first = model.encode("a", add_special_tokens=False).tokens[0]
        settings["add_prefix_space"] = first.startswith("▁")
    write_json(folder / "tokenizer_config.json", settings)


def _write_templates(tokenizer: ours.Tokenizer, folder: Path) -> None:
    """In this one place, since readers differ on which of two places wins."""
    if tokenizer.chat_template:
        write_file(folder / ours.TEMPLATE_FILE, tokenizer.chat_template)


def _for_transformers_4_too(settings: dict[str, Any]) -> dict[str, Any]:
    """Also leaves out what names code, or a file on the machine that saved it."""
    dropped = ("auto_map", "chat_template", "tokenizer_file", "special_tokens_map_file")
    settings = {key: value for key, value in settings.items() if key not in dropped}
    if isinstance(settings.get("extra_special_tokens"), list):  # on which transformers 4 fails
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings


def _class_of(model: tokenizers.Tokenizer, named: str | None, model_type: str | None) -> str:
    """For most other classes, transformers 5 splits text by the class's rules, not the file's.

    llama.cpp takes a Phi's tokenizer for SentencePiece unless it is called GPT-2's, and
    transformers follows a Phi's tokenizer.json whatever it is called.
    """
    is_byte_level = isinstance(model.decoder, decoders.ByteLevel)
    splits_like_gpt2 = (
        isinstance(model.pre_tokenizer, pre_tokenizers.ByteLevel)
        and model.pre_tokenizer.use_regex
        and model.normalizer is None
        and not getattr(model.model, "ignore_merges", True)
    )
    if is_byte_level and (model_type == "phi3" or (named == _GPT2 and splits_like_gpt2)):
        return _GPT2
    return "PreTrainedTokenizerFast"


def _added_tokens(model: tokenizers.Tokenizer) -> dict[str, dict[str, Any]]:
    fields = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
    return {
        str(id_): {name: getattr(token, name) for name in fields}
        for id_, token in sorted(model.get_added_tokens_decoder().items())
    }


def _has_the_same_pieces(content: bytes | None, model: tokenizers.Tokenizer) -> TypeGuard[bytes]:
    """llama.cpp prefers a tokenizer.model, so one of tiktoken, or an outdated one, is left out."""
    from sentencepiece import SentencePieceProcessor

    if not content:
        return False
    try:
        pieces = SentencePieceProcessor(model_proto=content)
    except RuntimeError:
        return False
    added = model.get_added_tokens_decoder()
    ordinary = {id_: token for token, id_ in model.get_vocab().items() if id_ not in added}
    return all(id_ < len(pieces) and pieces.id_to_piece(id_) == ordinary[id_] for id_ in ordinary)


def splits_like_qwen(tokenizer: ours.Tokenizer) -> bool:
    """Whether text keeps its tokens under Qwen's rules, which cut numbers into digits."""
    content = tokenizer.files.get("tokenizer.json", b"")
    is_qwens = b'"NFC"' in content and rb"\\p{N}|" in content
    return is_qwens or isinstance(tokenizer, ours.ByteTokenizer)
