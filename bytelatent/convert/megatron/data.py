"""The flags of the corpora and the tokenizer."""

import os
import re

from bytelatent.convert.translation import Translation, as_number

_TOKENIZERS = {
    "PretrainedFromHF": "hf",
    "HuggingFaceTokenizer": "hf",
    "HFTokenizer": "hf",
    "GPT2BPETokenizer": "hf",
    "SentencePieceTokenizer": "sentencepiece",
    "GPTSentencePieceTokenizer": "sentencepiece",
    "Llama2Tokenizer": "sentencepiece",
    "MagistralTokenizer": "hf",
}
_STAND_INS = {
    "GPT2BPETokenizer": "The tokenizer is taken to be GPT-2's. If yours is another, set "
    "data.tokenizer.path to its tokenizer.json.",
    "MagistralTokenizer": "Mistral's tekken.json is not read. Set data.tokenizer.path to the same "
    "tokenizer as a tokenizer.json.",
}
_WEIGHTED = "train-weighted-split-paths"
_HELD_OUT = ("valid-data-path", "valid-weighted-split-paths", "valid-weighted-split-paths-path")


def translate(t: Translation) -> None:
    if t.is_on("mock-data"):
        _mock_data(t)
    else:
        _sources(t)
    _tokenizer(t)
    held_out = t.first(*_HELD_OUT, "data-path2")
    if held_out in t:
        t.put("eval.enabled", False, held_out)
        t.notes.append(
            f"The run does not validate on --{held_out}. Name those files x.val.bin and x.val.idx "
            "beside a source x, unset data.split, and set eval.enabled=true."
        )


def _mock_data(t: Translation) -> None:
    _split(t)
    if "data.sources" not in t.overrides:
        t.put("data.root_dir", "embedded://corpus", "mock-data")
        t.put("data.sources", {"python_code": 1}, "mock-data")
        t.notes.append("The embedded corpus stands in for mock data. For yours, set data.sources.")


def _sources(t: Translation) -> None:
    flag = t.first("data-path", "train-data-path", _WEIGHTED)
    words = _weighted_ranges(t) if flag == _WEIGHTED else t.words(flag)
    if flag == "data-path":
        _split(t)
    weights = as_number(words[::2])
    if not words:
        t.need("data.sources", "The recipe names no files.", flag)
    elif len(words) % 2 == 0 and not any(isinstance(each, str) for each in weights):
        _mix(t, flag, words[1::2], weights)
    elif len(words) > 1 and all("/" in word for word in words):
        t.need("data.sources", "Without weights, the corpora's sizes set the mix.", flag)
    else:
        _mix(t, flag, [" ".join(words)], [1])


def _weighted_ranges(t: Translation) -> list[str]:
    """BigScience's `NAME: WEIGHT START:END PATH, ...`, as weights and paths in turn."""
    words = t.text(_WEIGHTED).partition(":")[2].replace(",", " ").split()
    match [as_number(each.split(":")) for each in set(words[1::3])]:
        case [[0, int() | float() as end]] if len(words) % 3 == 0 and 0 < end <= 1:
            t.put("data.split", [end, 0, round(1 - end, 12)], _WEIGHTED)
        case _:
            t.need("data.split", "Every source trains on the same first share here.", _WEIGHTED)
    return [word for at, word in enumerate(words) if at % 3 != 1]


def _mix(t: Translation, flag: str, paths: list[str], weights: list[float]) -> None:
    if "data.sources" in t.overrides:
        t.credit("data.sources", flag)
        return
    folder = os.path.commonprefix(paths).rpartition("/")[0]
    root = "/".join(filter(None, [t.text("aml-data-download-path").rstrip("/"), folder]))
    t.put("data.root_dir", root or ".", flag, "aml-data-download-path")
    mix: dict[str, float] = {}
    for path, weight in zip(paths, weights, strict=True):
        name = path.removeprefix(f"{folder}/") if folder else path
        mix[name] = mix.get(name, 0) + weight
    t.put("data.sources", mix, flag)


def _split(t: Translation) -> None:
    shares = as_number(re.split("[,/ ]+", t.text("split", "969,30,1").strip("'\"")))
    t.put("data.split", [*shares, 0] if len(shares) == 1 else shares, "split")


def _tokenizer(t: Translation) -> None:
    # Each fork's pretrain_gpt.py has this default.
    kind = t.text("tokenizer-type", "GPT2BPETokenizer")
    if kind == "NullTokenizer" and t.is_on("mock-data"):
        t.put("data.tokenizer.name", "bytes", "tokenizer-type")
        return
    if "tokenizer-type" not in t and "vocab-file" not in t:
        t.need("data.tokenizer.name", "It is missing.", "tokenizer-type")
        return
    t.choose("data.tokenizer.name", "tokenizer-type", _TOKENIZERS, kind)
    t.copy("data.tokenizer.path", t.first("tokenizer-name-or-path", "tokenizer-model"))
    if kind == "GPT2BPETokenizer":
        t.put("data.tokenizer.path", "openai-community/gpt2", "vocab-file", "merge-file")
    if kind in _STAND_INS and "data.tokenizer.path" not in t.overrides:
        t.notes.append(_STAND_INS[kind])
