"""Describes a consolidated Lingua checkpoint: consolidated.pth, with its params.json."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bytelatent.core.errors import UserError
from bytelatent.data.config import TokenizerConfig, TokenizerName
from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.base import Pretrained, Reader
from bytelatent.system.files import read_json

_WEIGHTS = "consolidated.pth"
_SAME_KEYS = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "ffn_dim_multiplier", "multiple_of"),
    *("norm_eps", "rope_theta", "max_seqlen", "vocab_size", "weight_tying", "sliding_window"),
}
_ABOUT_INITIAL_VALUES = {"seed", "init_base_std", "init_std_factor"}
_TOKENIZERS: dict[str, TokenizerName] = {"tiktoken": "tiktoken", "sp": "sentencepiece"}


def find(path: Path) -> Pretrained | None:
    """`path` is the file, its folder, or the step's folder above that."""
    candidates = (path, path / _WEIGHTS, path / "consolidated" / _WEIGHTS)
    weights = next((each for each in candidates if each.suffix == ".pth" and each.is_file()), None)
    if weights is None:
        return None
    beside, above = (folder / "params.json" for folder in weights.parents[:2])
    params_file = above if above.exists() and not beside.exists() else beside
    params = read_json(params_file)
    if not isinstance(params, dict) or not isinstance(params.get("model"), dict):
        raise UserError(f"{params_file} has no model section, so it is not Lingua's.")
    model, data = _model(params["model"], params_file), params.get("data") or {}

    def open_weights() -> Reader:
        from bytelatent.pretrained import lingua_weights

        return lingua_weights.open_weights(weights, model)

    tokenizer = _tokenizer(data.get("tokenizer") or {}, weights.parent)
    add_bos = data.get("add_bos", True)
    return Pretrained(
        str(weights), model, open_weights, tokenizer, add_bos, files=lambda: [weights]
    )


def _model(theirs: dict[str, Any], origin: Path) -> ModelConfig:
    if ignored := sorted(theirs.keys() - _SAME_KEYS - _ABOUT_INITIAL_VALUES):
        raise UserError(
            f"{origin} has settings that would have to be ignored: {', '.join(ignored)}. "
            "Only Lingua's main Llama model is supported."
        )
    ours = {key: value for key, value in theirs.items() if key in _SAME_KEYS and value is not None}
    if "vocab_size" not in ours:
        raise UserError(f"{origin} has no model.vocab_size. Add the embedding's number of rows.")
    if "n_heads" not in ours and {"dim", "head_dim"} <= ours.keys():
        ours["n_heads"] = ours["dim"] // ours["head_dim"]
    try:
        return ModelConfig.model_validate(ours)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, ("model", *problem["loc"])))
        raise UserError(f"{origin} cannot be followed: {key}: {problem['msg']}") from None


def _tokenizer(theirs: dict[str, Any], folder: Path) -> TokenizerConfig | None:
    """params.json holds a path on the machine that trained it. A copy beside it counts too."""
    if theirs.get("name") == "bytes":  # its ids are those of a tiktoken file without merges
        return TokenizerConfig(name="tiktoken", path="embedded://bpe-256")
    path = Path(theirs.get("path") or "")
    for file in (folder / path.name, path):
        if theirs.get("name") in _TOKENIZERS and file.is_file():
            return TokenizerConfig(name=_TOKENIZERS[theirs["name"]], path=str(file.absolute()))
    return None
