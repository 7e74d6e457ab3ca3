"""Grouped-query attention."""

from torch import Tensor, nn

from bytelatent.models.config import ModelConfig
from bytelatent.models.kernels import Attend
from bytelatent.models.layers import Linear
from bytelatent.models.rope import Rotation


class GroupedQueryAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_width = config.head_width
        query_width = config.n_heads * config.head_width
        kv_width = config.kv_heads * config.head_width
        self.query = Linear(config.dim, query_width, config.init_base_std)
        self.key = Linear(config.dim, kv_width, config.init_base_std)
        self.value = Linear(config.dim, kv_width, config.init_base_std)
        self.out = Linear(query_width, config.dim, config.init_base_std)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        """[rows, length, dim] -> the same. `attend` brings the mask, the kernel and any cache."""
        heads = (-1, self.head_width)
        query = rotation.apply(self.query(x).unflatten(-1, heads))
        key = rotation.apply(self.key(x).unflatten(-1, heads))
        value = self.value(x).unflatten(-1, heads)
        return self.out(attend(query, key, value).flatten(2))
