"""All that the decoder knows of other ranks. The defaults leave a forward pass whole."""

from dataclasses import dataclass

from torch import Tensor

from bytelatent.core.groups import ALONE, Group
from bytelatent.core.masks import MaskSpec
from bytelatent.models.config import ModelConfig
from bytelatent.models.ops import kernels


@dataclass(frozen=True)
class TensorSplit:
    """Ranks that each have some heads, some of the feed-forward and some of the vocabulary."""

    group: Group = ALONE
    stream: Group = ALONE
    """The same ranks if, between matmuls, each keeps only its share of every row's tokens."""

    def enter(self, x: Tensor) -> Tensor:
        """From the residual stream to the input of a split matmul."""
        return self.stream.gather(x, 1)

    def leave(self, partial: Tensor) -> Tensor:
        """From this rank's term of a branch's output to the residual stream."""
        if self.stream.size > 1:
            return self.stream.own_of_sum(partial, 1)
        return self.group.sum(partial)


class ContextSplit:
    """Ranks that each have some tokens of every row, and meet only where tokens are mixed."""

    group = ALONE

    def own(self, x: Tensor) -> Tensor:
        """[rows, length, ...] -> this rank's tokens."""
        return x

    def whole(self, x: Tensor) -> Tensor:
        return x

    def to_heads(self, x: Tensor) -> Tensor:
        """[rows, this rank's tokens, channels] -> [rows, length, this rank's channels]."""
        return x

    def to_tokens(self, x: Tensor) -> Tensor:
        """Undoes `to_heads`."""
        return x

    def lower(self, spec: MaskSpec, scores: kernels.Scores, config: ModelConfig) -> kernels.Attend:
        """`spec` is of the whole rows, and the result attends for this rank's tokens."""
        return kernels.lower(spec, scores, config)
