"""One layer of the decoder: tokens are mixed, and then each goes through a feed-forward."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.built_ins import LAYERS, PARTS
from bytelatent.models.attention import Attention, KeysAndValues
from bytelatent.models.config import NO_MIXER, ModelConfig
from bytelatent.models.feed_forward import FeedForward, TokenInfo
from bytelatent.models.initial_values import Constant
from bytelatent.models.layers import Norm, optional_norm
from bytelatent.models.mixers.mixer import Mixer
from bytelatent.models.ops.fused.fusion import Fusion
from bytelatent.models.ops.fused.projections import is_unobserved
from bytelatent.models.own_parts import build_part
from bytelatent.models.positions import Rotation
from bytelatent.models.shortcuts import (
    ResidualScalars,
    ShortcutInputs,
    ValueEmbedding,
    adding_to_values,
)
from bytelatent.models.splits import TensorSplit


class Block(nn.Module):
    """A residual block, which may lack either of its halves.

    The norms around a mixer are named as those around attention.
    """

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.scalars = ResidualScalars(config, layer) if config.residual_scalars else None
        self.attends = self.is_recurrent = False
        if config.mixer_of(layer) != NO_MIXER:
            self._add_mixer(config, layer)
        self.has_feed_forward = config.has_feed_forward(layer)
        if self.has_feed_forward:
            norm, feed_forward, post_norm = _feed_forward(config, layer)
            self.feed_forward_norm = norm
            self.feed_forward = feed_forward
            self.feed_forward_post_norm = post_norm

        self.lends_keys = config.lends_keys(layer)
        self.dropout = config.residual_dropout or 0.0
        self.branch_scale = None
        if config.depth_multiplier:
            self.branch_scale = config.depth_multiplier / config.n_layers**0.5
        self.initial: dict[str, Constant] = {}
        # The parallel passes replace these two. As they are, they change nothing.
        self.split = TensorSplit()
        self.fusion = Fusion()

    def _add_mixer(self, config: ModelConfig, layer: int) -> None:
        self.attention_norm = optional_norm(config, config.dim, config.pre_norms)
        token_mixer = _token_mixer(config.of_layer(layer), layer)
        if isinstance(token_mixer, Mixer):
            self.mixer, self.is_recurrent = token_mixer, True
        else:
            self.attention, self.attends = token_mixer, True
        has_table = config.has_value_embedding(layer)
        self.value_embedding = ValueEmbedding(config.of_layer(layer)) if has_table else None
        self.attention_post_norm = optional_norm(config, config.dim, config.post_norms)

    def forward(
        self,
        x: Tensor,
        rotation: Rotation | None,
        attend: Any,
        borrowed: KeysAndValues | None,
        token_info: TokenInfo | None,
        shortcuts: ShortcutInputs | None = None,
    ) -> tuple[Tensor, KeysAndValues | None, Any]:
        """Takes the residual stream, [rows, length, dim].

        `attend` brings the mask, the kernel and any cache. In a recurrent block, it runs the mixer.
        Returns the new stream, any keys and values to lend on, and any statistics that the
        feed-forward has gathered.
        """
        x = self.scaled_stream(x, shortcuts)
        mixed, keys = None, None
        if self.attends or self.is_recurrent:
            x, normed = self._add_and_norm(x, None, self.attention_norm)
            mixed, keys = self._mix(self.split.enter(normed), rotation, attend, borrowed, shortcuts)
            mixed = self._as_branch(self.attention_post_norm(self.split.leave(mixed)))
        if not self.has_feed_forward:
            assert mixed is not None
            return x + mixed, None, None

        x, normed = self._add_and_norm(x, mixed, self.feed_forward_norm)
        fed, statistics = self.feed_forward(self.split.enter(normed), token_info)
        fed = self.feed_forward_post_norm(self.split.leave(fed))
        return x + self._as_branch(fed), keys if self.lends_keys else None, statistics

    def _mix(
        self,
        x: Tensor,
        rotation: Rotation | None,
        attend: Any,
        borrowed: KeysAndValues | None,
        shortcuts: ShortcutInputs | None,
    ) -> tuple[Tensor, KeysAndValues | None]:
        if self.is_recurrent:
            return attend(self.mixer, x), None
        if self.value_embedding is not None:
            assert shortcuts is not None
            attend = adding_to_values(attend, self.value_embedding(x, shortcuts.tokens))
        return self.attention(x, rotation, attend, borrowed)

    def mixer_flops(self, of_attention: float) -> float:
        """For a token, besides those of its matrices."""
        return self.mixer.flops_per_token() if self.is_recurrent else self.attends * of_attention

    def scaled_stream(self, x: Tensor, shortcuts: ShortcutInputs | None = None) -> Tensor:
        """The block's input, as its branches see it."""
        if self.scalars is None:
            return x
        assert shortcuts is not None
        return self.scalars(x, shortcuts.embeddings)

    def _as_branch(self, output: Tensor) -> Tensor:
        if self.training and self.dropout:
            output = F.dropout(output, self.dropout)
        return output * self.branch_scale if self.branch_scale else output

    def _add_and_norm(
        self, x: Tensor, branch: Tensor | None, norm: nn.Module
    ) -> tuple[Tensor, Tensor]:
        """The stream with any branch added, and its norm. On a GPU, one kernel does both."""
        kernel = self.fusion.add_and_norm
        if kernel is not None and type(norm) is Norm and is_unobserved(norm):
            return kernel(x, branch, norm.gain(x.dtype), norm.eps)
        if branch is not None:
            x = x + branch
        return x, norm(x)


def _token_mixer(config: ModelConfig, layer: int) -> nn.Module:
    if (name := config.mixer_of(layer)) != "attention":
        return build_part(name, "model.mixers", (Mixer, Attention), config, layer)
    if config.attention_part:
        key = "model.attention_part"
        return build_part(config.attention_part, key, (Attention,), config, layer)
    if kind := config.attention_kind:
        return LAYERS.find_built_in(kind)(config, layer)
    return PARTS.find_built_in("attention")(config, layer)


def _feed_forward(config: ModelConfig, layer: int) -> tuple[nn.Module, nn.Module, nn.Module]:
    """With the norms before and after it."""
    if kind := config.feed_forward_kind(layer):
        return LAYERS.find_built_in(kind)(config)
    if name := config.feed_forward_part:
        key = "model.feed_forward_part"
        feed_forward = build_part(name, key, (FeedForward,), config, config.ffn_width)
    else:
        feed_forward = FeedForward(config, config.ffn_width)
    post_norm = optional_norm(config, config.dim, config.post_norms)
    return optional_norm(config, config.dim, config.pre_norms), feed_forward, post_norm
