"""Grouped-query attention."""

from torch import Tensor, nn

from bytelatent.models.config import ModelConfig
from bytelatent.models.kernels import Attend
from bytelatent.models.layers import Linear, optional_norm
from bytelatent.models.positions import Rotation

KeysAndValues = tuple[Tensor, Tensor]


class GroupedQueryAttention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        dim, head, has_qk_norm = config.dim, config.head_width, config.qk_norm is not None
        self.head_width = head
        self.query = Linear(config, dim, config.n_heads * head, config.qkv_bias)
        self.query_norm = optional_norm(config, head, has_qk_norm)
        if not config.borrows_keys(layer):
            self.key = Linear(config, dim, config.kv_heads * head, config.qkv_bias)
            self.key_norm = optional_norm(config, head, has_qk_norm)
            self.value = Linear(config, dim, config.kv_heads * head, config.qkv_bias)
        self.out = Linear(
            config, config.n_heads * head, dim, config.attention_out_bias, ends_branch=True
        )

    def forward(
        self, x: Tensor, rotation: Rotation | None, attend: Attend, borrowed: KeysAndValues | None
    ) -> tuple[Tensor, KeysAndValues]:
        """[rows, length, dim] -> the same. `attend` brings the mask, the kernel and any cache."""

        def heads(projection: nn.Module) -> Tensor:
            return projection(x).unflatten(-1, (-1, self.head_width))

        def placed(y: Tensor) -> Tensor:
            return y if rotation is None else rotation.apply(y)

        query = placed(self.query_norm(heads(self.query)))
        key, value = borrowed or (placed(self.key_norm(heads(self.key))), heads(self.value))
        return self.out(attend(query, key, value).flatten(2)), (key, value)
