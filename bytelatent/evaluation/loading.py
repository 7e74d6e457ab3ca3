"""Loads a checkpoint for inference."""

import torch

from bytelatent.checkpoint.store import Checkpoint
from bytelatent.checkpoint.tensors import named_tensors, read_tensors
from bytelatent.core.precision import DTYPES
from bytelatent.evaluation.config import GeneratorConfig
from bytelatent.generation.text_model import TextModel
from bytelatent.models.decoder import Decoder


def load_text_model(
    checkpoint: Checkpoint, config: GeneratorConfig, device: torch.device
) -> TextModel:
    default = torch.bfloat16 if device.type == "cuda" else torch.float32
    manifest = checkpoint.manifest
    with torch.device("meta"):
        # The kernel that training asked for may not run on this device.
        decoder = Decoder(manifest.model.model_copy(update={"attn_impl": "sdpa"}))
    decoder.to(default if config.dtype == "auto" else DTYPES[config.dtype]).to_empty(device=device)
    read_tensors(named_tensors(decoder, {}), checkpoint)
    decoder.eval().requires_grad_(False)
    return TextModel(decoder, checkpoint.tokenizer(), manifest.add_bos, config.max_tokens)
