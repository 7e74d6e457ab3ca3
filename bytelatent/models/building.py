"""From a config to its network."""

import torch

from bytelatent.core.built_ins import NETWORKS
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder


def on_meta(config: ModelConfig) -> Decoder:
    """Without storage."""
    with torch.device("meta"):
        return NETWORKS.find_built_in(config.network.name)(config)


def parameter_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    """Buffers, such as the routers' selection biases, are among them."""
    return {name: tensor.shape for name, tensor in on_meta(config).state_dict().items()}
