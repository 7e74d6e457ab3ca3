"""From a config to its network."""

import torch

from bytelatent.models.blt.model import ByteLatent
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.models.denoiser import Denoiser


def on_meta(config: ModelConfig) -> Decoder:
    """Without storage."""
    with torch.device("meta"):
        return (ByteLatent if config.blt else Denoiser if config.diffusion else Decoder)(config)


def parameter_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    """Buffers, such as the routers' selection biases, are among them."""
    return {name: tensor.shape for name, tensor in on_meta(config).state_dict().items()}
