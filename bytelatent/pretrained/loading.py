"""Loads a stored model for inference, whole on one device."""

import torch

from bytelatent.core.host import keep_freed_memory
from bytelatent.core.precision import DTYPES
from bytelatent.generation.config import GeneratorConfig
from bytelatent.generation.text_model import TextModel
from bytelatent.models.decoder import Decoder
from bytelatent.pretrained.base import Pretrained


def load_decoder(stored: Pretrained, config: GeneratorConfig, device: torch.device) -> Decoder:
    read = stored.open_weights()
    default = torch.bfloat16 if device.type == "cuda" else torch.float32
    with torch.device("meta"):
        # The kernel that training asked for may not run on this device.
        decoder = Decoder(stored.model.model_copy(update={"attn_impl": "sdpa"}))
    decoder.to(default if config.dtype == "auto" else DTYPES[config.dtype]).to_empty(device=device)
    read(decoder.state_dict())
    if device.type == "cpu":
        keep_freed_memory()
    return decoder.eval().requires_grad_(False)


def with_text(decoder: Decoder, stored: Pretrained, config: GeneratorConfig) -> TextModel:
    return TextModel(decoder, stored.tokenizer, stored.add_bos, stored.start_id, config.max_tokens)


def load_text_model(stored: Pretrained, config: GeneratorConfig, device: torch.device) -> TextModel:
    _ = stored.tokenizer  # a missing one fails before the weights are fetched
    return with_text(load_decoder(stored, config, device), stored, config)
