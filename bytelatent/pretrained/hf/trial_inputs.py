"""How each of our networks, and its counterpart in transformers, is run to compare the two."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.generation.padded import read_prompts
from bytelatent.models.blt.model import ByteLatent
from bytelatent.models.decoder import Decoder
from bytelatent.models.diffusion.denoiser import Denoiser
from bytelatent.models.head import ValueHead, VocabularyHead


def outputs_and_arguments(decoder: Decoder, tokens: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Our outputs for [rows, length] tokens, and what transformers needs besides those."""
    length = tokens.shape[1]
    if isinstance(decoder, Denoiser):
        # The tokens are its prompt, and again its canvas.
        _, cache = read_prompts(decoder, tokens.tolist(), length)
        positions = cache.advance(length, is_open_block=True)
        logits = decoder(tokens, positions, VocabularyHead.logits, cache=cache)
        return logits, {"decoder_input_ids": tokens}

    read = ValueHead.values if decoder.config.heads == "value" else VocabularyHead.logits
    outputs = decoder(tokens, torch.arange(length).expand_as(tokens), read)
    if isinstance(decoder, ByteLatent):
        patcher = decoder.patcher
        ends = torch.stack([patcher.ends(patcher.of_row(row[None])) for row in tokens])
        return outputs, {"patch_lengths": patch_lengths(ends)}
    return outputs, {}


def patch_lengths(ends: Tensor) -> Tensor:
    """As transformers takes them: of each row and one byte more, followed by zeros."""
    ids = F.pad(ends, (1, 0)).cumsum(1)
    lengths = ids.new_zeros(len(ids), int(ids.max()) + 1)
    return lengths.scatter_add(1, ids, torch.ones_like(ids))
