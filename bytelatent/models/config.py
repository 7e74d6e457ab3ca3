"""The `model` group."""

from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from bytelatent.core.schema import Section

AttentionBackend = Literal["auto", "sdpa", "flex_attention", "xformers"]


class ModelConfig(Section):
    dim: PositiveInt = 512
    """Width of the residual stream."""
    n_layers: PositiveInt = 8
    """Number of blocks."""
    n_heads: PositiveInt = 8
    """Query heads."""
    n_kv_heads: PositiveInt | None = None
    """Key and value heads. Unset, as many as query heads."""
    head_dim: PositiveInt | None = None
    """Width of a head. Unset, dim / n_heads."""
    ffn_dim: PositiveInt | None = None
    """Width of the feed-forward. Unset, 8/3 of dim, times the multiplier, rounded up."""
    ffn_dim_multiplier: PositiveFloat | None = None
    """Scales the derived feed-forward width."""
    multiple_of: PositiveInt = 256
    """The derived feed-forward width is rounded up to a multiple of this."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding. Unset, the tokenizer's size."""
    max_seqlen: PositiveInt | None = None
    """Longest context in evaluation and generation. Unset, data.seq_len."""
    weight_tying: bool = False
    """The head reuses the embedding's weights."""
    sliding_window: PositiveInt | None = None
    """Tokens that a query sees, itself included. Unset, all earlier ones."""
    norm_eps: PositiveFloat = 1e-5
    """Added to the mean square in each norm."""
    rope_theta: PositiveFloat = 10_000.0
    """Base of the rotary frequencies."""
    init_base_std: PositiveFloat | None = None
    """Deviation of the initial matrices. Unset, one over the root of each one's input width."""
    attn_impl: AttentionBackend = "auto"
    """Attention kernel. auto takes FlexAttention for masks on a GPU, and SDPA otherwise."""

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.dim // self.n_heads

    @property
    def ffn_width(self) -> int:
        if self.ffn_dim:
            return self.ffn_dim
        width = max(1, int((self.ffn_dim_multiplier or 1) * (8 * self.dim // 3)))
        return -(-width // self.multiple_of) * self.multiple_of

    @property
    def context_length(self) -> int:
        """A run fills in `max_seqlen`; a bare config gets Llama's."""
        return self.max_seqlen or 2048

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.head_dim is None and self.dim % self.n_heads:
            fitting = [n for n in range(1, self.dim + 1) if self.dim % (2 * n) == 0]
            nearest = sorted(sorted(fitting, key=lambda n: abs(n - self.n_heads))[:2])
            raise ValueError(
                f"model.n_heads={self.n_heads} does not divide model.dim={self.dim}. "
                f"Use {' or '.join(map(str, nearest)) or 'another number of'} heads, "
                "or set model.head_dim."
            )
        if self.n_heads % self.kv_heads:
            raise ValueError(
                f"model.n_kv_heads={self.kv_heads} does not divide model.n_heads={self.n_heads}. "
                "Use a divisor, or null for as many as query heads."
            )
        if self.head_width % 2:
            raise ValueError(
                f"Heads are {self.head_width} wide, but RoPE rotates pairs. "
                "Set model.head_dim, or model.dim / model.n_heads, to an even number."
            )
        if self.ffn_dim and self.ffn_dim_multiplier:
            raise ValueError(
                "model.ffn_dim and model.ffn_dim_multiplier both set the feed-forward width. "
                "Set one of them to null."
            )
        return self
