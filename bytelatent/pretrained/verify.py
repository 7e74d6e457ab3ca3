"""Checks an export with transformers, if that is installed."""

import importlib.util
import logging
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.data.tokenizer_json import SAMPLE
from bytelatent.generation.config import GeneratorConfig
from bytelatent.models.building import parameter_shapes
from bytelatent.models.config import ModelConfig
from bytelatent.parallel.world import World
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.hf.tokenizer_export import QWEN2, splits_like_qwen
from bytelatent.pretrained.hf.trial_inputs import outputs_and_arguments
from bytelatent.pretrained.loading import load_decoder
from bytelatent.system.files import read_json
from bytelatent.system.host import import_quietly

logger = logging.getLogger(__name__)

_TOKENS = 48
_TOLERANCE = 1e-4  # of the largest logit, since rounding grows with it


def verify(stored: Pretrained, folder: Path, dtype: torch.dtype) -> None:
    size = 4 * sum(shape.numel() for shape in parameter_shapes(stored.model).values())
    if importlib.util.find_spec("transformers") is None:
        logger.warning("The export is not verified: transformers is not installed.")
        return
    if 2.5 * size > psutil.virtual_memory().available:
        logger.warning("The export is not verified: two fp32 copies would not fit in memory.")
        return
    import_quietly("torchao")  # which transformers is about to
    import transformers

    if stored.tokenizer_config is not None:
        expected_ids = stored.tokenizer.encode_document(SAMPLE, stored.add_bos, add_eos=False)
        # The export has said so if a Qwen2 cannot have its tokenizer.
        is_qwen2 = read_json(folder / "config.json")["model_type"] in QWEN2
        is_plain = is_qwen2 and not splits_like_qwen(stored.tokenizer)
        loader = transformers.PreTrainedTokenizerFast if is_plain else transformers.AutoTokenizer
        theirs = loader.from_pretrained(folder, trust_remote_code=False)
        if theirs.encode(SAMPLE) != expected_ids:
            raise UserError(_refusal(f"{type(theirs).__name__} gives other tokens than ours"))

    shape = (2, min(_TOKENS, stored.model.context_length))
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(stored.model.vocab_size or 1, shape, generator=generator)
    decoder = load_decoder(stored, GeneratorConfig(dtype="fp32"), World(torch.device("cpu")))
    for parameter in decoder.parameters():
        parameter.copy_(parameter.to(dtype))
    with torch.no_grad():
        expected, options = outputs_and_arguments(decoder, tokens)
        del decoder
        name = read_json(folder / "config.json")["architectures"][0]
        # Only eager attention caps its scores, and only eager experts take any width.
        eager = {"attn_implementation": "eager"}
        eager |= {"experts_implementation": "eager"} if stored.model.is_sparse else {}
        model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, **eager)
        actual = _their_outputs(model, stored.model, tokens, options)
    gap = (actual - expected).abs().max().item()
    if not gap <= _TOLERANCE * max(1.0, expected.abs().max().item()):
        raise UserError(_refusal(f"its logits differ from ours by {gap:.2g}"))
    logger.info("Verified: the logits of %s differ from ours by %.1g.", type(model).__name__, gap)


def _their_outputs(model: Any, config: ModelConfig, tokens: Tensor, options: Any) -> Tensor:
    if config.heads == "value":
        return model.score(model.base_model(tokens).last_hidden_state)[..., 0]
    return model(tokens, **options).logits


def _refusal(cause: str) -> str:
    return (
        f"transformers does not reproduce the export: {cause}. Nothing was written. "
        "Try a newer transformers, or verify=false to export all the same."
    )
