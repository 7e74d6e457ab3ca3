"""The `model` group. Its defaults make a Llama."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from bytelatent.core.errors import UserError
from bytelatent.core.nested import leaves
from bytelatent.core.schema import Heads, Section
from bytelatent.models.architecture import architecture_of
from bytelatent.models.attention_config import Fraction, FullLayersConfig, MlaConfig
from bytelatent.models.blt.config import BltConfig, StackName
from bytelatent.models.checks import check_model, idle_key_warnings
from bytelatent.models.diffusion.config import DiffusionConfig
from bytelatent.models.mixers.config import MIXER_OPTIONS, MixerOptions, sized_options
from bytelatent.models.moe.config import MoeConfig, RoutingConfig, check_experts
from bytelatent.models.mtp.config import MtpConfig, check_mtp
from bytelatent.models.network import NetworkConfig
from bytelatent.models.rope_config import LongRopeScaling, RopeScaling

AttentionBackend = Literal["auto", "sdpa", "cudnn", "flash", "flex_attention", "xformers"]
Dropout = Annotated[float, Field(ge=0, lt=1)]
LayerPattern = Annotated[list[bool], Field(min_length=1)]

NO_MIXER = "none"
DROPOUTS = ("embedding_dropout", "attention_dropout", "residual_dropout")
NETWORK_SECTIONS: dict[str, type[NetworkConfig]] = {"diffusion": DiffusionConfig, "blt": BltConfig}
SECTIONS = ("moe", "mla", "full_layers", *NETWORK_SECTIONS)
_PLAIN_DECODER = NetworkConfig()
INITIAL_VALUES = (
    *("init_base_std", "init_depth_scaled", "init_zero_outputs", "init_embedding_std"),
    *("init_head_std", "mup_base_dim"),
)
# These leave alone what given weights compute.
NOT_ARCHITECTURE = ("family", "attn_impl", "routing", *INITIAL_VALUES, *DROPOUTS)


class ModelConfig(Section):
    family: str | None = None
    """The model_type of the Hugging Face architecture that an export tries first."""

    dim: PositiveInt = 512
    """Width of the residual stream."""
    n_layers: PositiveInt = 8
    """Number of blocks."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding. Unset, the tokenizer's size, rounded up to vocab_multiple_of."""
    vocab_multiple_of: PositiveInt = 1
    """Pads a derived vocabulary. Padding stays in the softmax, but is never generated."""
    max_seqlen: PositiveInt | None = None
    """Longest context in evaluation and generation. Unset, data.seq_len."""
    weight_tying: bool = False
    """The head reuses the embedding's weights."""
    heads: Heads = "vocabulary"
    """What the model gives: logits, one value for each token, or both. The objective sets it."""
    diffusion: DiffusionConfig | None = None
    """Text is generated a canvas at a time, by denoising. objective=block_diffusion sets it."""
    blt: BltConfig | None = None
    """Makes it a Byte Latent Transformer, whose local decoder the other keys then describe."""

    mixers: Annotated[list[str], Field(min_length=1)] = ["attention"]
    """What mixes tokens, repeated over the layers: attention, gated_deltanet, mamba2, min_gru,
    min_lstm, hawk, none, or the name of a registered part."""
    part_options: dict[str, dict[str, Any]] = {}
    """The name of a mixer or of another part -> its options."""
    feed_forwards: LayerPattern = [True]
    """Whether a block has a feed-forward, repeated over the layers."""
    mtp: MtpConfig = MtpConfig()
    """Multi-token prediction."""

    n_heads: PositiveInt = 8
    """Query heads."""
    n_kv_heads: PositiveInt | None = None
    """Key and value heads. Unset, as many as query heads."""
    head_dim: PositiveInt | None = None
    """Width of a head. Unset, dim / n_heads."""
    kv_share_factor: Annotated[int, Field(ge=2)] | None = None
    """Every n-th layer has no keys and values of its own, and uses the layer's before it."""
    sliding_window: PositiveInt | None = None
    """Tokens that a query sees, itself included. Unset, all earlier ones."""
    window_pattern: Annotated[str, Field(pattern="^[SF]+$")] = "S"
    """Repeats over the layers: S has the sliding window, F attends in full."""
    full_layers: FullLayersConfig | None = None
    """How attention differs in the layers that attend in full."""
    values_from_keys: bool = False
    """The key projection gives the values too."""
    attention_scale: PositiveFloat | None = None
    """Multiplies attention scores. Unset, one over the root of the head's width."""
    attention_softcap: PositiveFloat | None = None
    """c in c * tanh(score / c)."""
    attention_gate: bool = False
    """A sigmoid of the input multiplies each channel of attention's output, as in Qwen3-Next."""
    attention_sinks: bool = False
    """Each head's softmax has one more, learned score, which has no value, as in gpt-oss."""
    mla: MlaConfig | None = None
    """Multi-head latent attention, in place of grouped queries."""
    attention_part: str | None = None
    """The name under which your own attention is registered."""
    attn_impl: AttentionBackend = "auto"
    """Training's attention kernel. auto skips what a mask hides, and on a GPU times the others."""

    positions: Literal["rope", "learned", "alibi", "none"] = "rope"
    """How the model tells the order of tokens. learned has max_seqlen entries."""
    rope_layers: LayerPattern = [True]
    """Whether a layer's attention has RoPE, repeated over the layers."""
    rope_theta: PositiveFloat = 10_000.0
    """Base of the rotary frequencies."""
    rope_fraction: Fraction = 1.0
    """Share of each head that rotates."""
    rope_frequency_share: Fraction = 1.0
    """Of the frequencies of that part, only this share is used: the highest."""
    rope_scaling: RopeScaling | None = None
    """Stretches RoPE. Its rope_type is linear, llama3, yarn or longrope."""

    ffn_dim: PositiveInt | None = None
    """Width of the feed-forward. Unset, 8/3 of dim (ungated: 4), times the multiplier."""
    ffn_dim_multiplier: PositiveFloat | None = None
    """Scales the derived feed-forward width."""
    multiple_of: PositiveInt = 256
    """The derived feed-forward width is rounded up to a multiple of this."""
    activation: Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"] = "silu"
    """Of the feed-forward. relu2 is the square of ReLU."""
    ffn_gated: bool = True
    """With silu this makes SwiGLU; with a gelu, GeGLU."""
    feed_forward_part: str | None = None
    """The name under which your own dense feed-forward is registered."""
    moe: MoeConfig | None = None
    """Mixtures of experts, in place of dense feed-forwards."""
    routing: RoutingConfig = RoutingConfig()
    """How they are trained. None of it acts in evaluation or generation."""

    norm: Literal["rms", "layer"] = "rms"
    """RMSNorm, or LayerNorm with a bias."""
    norm_eps: PositiveFloat = 1e-5
    """Added to the mean square in each norm."""
    norm_gains: bool = True
    """false leaves the RMSNorms without parameters."""
    norm_offset: bool = False
    """Each norm's gain is 1 + its weight."""
    embedding_norm: bool = False
    """A norm after the embedding."""
    pre_norms: bool = True
    """A norm on the input of each mixer and feed-forward. OLMo 2 has only post_norms."""
    post_norms: bool = False
    """A norm on the output of each."""
    qk_norm: Literal["head", "projection"] | None = None
    """A norm of queries and keys before RoPE: over each head, or over all heads together."""
    value_norm: bool = False
    """An RMSNorm without a gain, of each head's values."""

    value_embedding_every: PositiveInt | None = None
    """The last layer and every n-th before it add a table's row for the token to their values."""
    residual_scalars: bool = False
    """Each block first scales the stream and adds the embeddings, by two learned numbers."""
    smear: bool = False
    """Each token's embedding takes in a gated share of the previous token's."""
    bigram_rows: PositiveInt | None = None
    """Of a table that adds to each embedding a row for the hash of its token and the previous."""

    qkv_bias: bool = False
    """Biases in the query, key and value projections."""
    attention_out_bias: bool = False
    """A bias in attention's output projection."""
    ffn_bias: bool = False
    """Biases in the feed-forwards, routed experts among them."""
    logit_bias: bool = False
    """A bias in the head."""

    embedding_multiplier: PositiveFloat | Literal["sqrt_dim"] = 1.0
    """Multiplies the token embeddings."""
    depth_multiplier: PositiveFloat | None = None
    """c: both residual branches are multiplied by c over the root of n_layers."""
    logit_multiplier: PositiveFloat = 1.0
    """Multiplies the logits, before any cap."""
    logit_softcap: PositiveFloat | None = None
    """c in c * tanh(logit / c)."""

    embedding_dropout: Dropout | None = None
    """Of the embeddings. Unset, init_from's, or none."""
    attention_dropout: Dropout | None = None
    """Of the attention weights. Unset, init_from's, or none."""
    residual_dropout: Dropout | None = None
    """Of each attention's and feed-forward's output. Unset, init_from's, or none."""
    init_base_std: PositiveFloat | None = None
    """Deviation of the initial matrices. Unset, one over the root of each one's input width."""
    init_depth_scaled: bool = False
    """Divide the deviation of each block's two output matrices by the root of 2 * n_layers."""
    init_zero_outputs: bool = False
    """Start those two at zero, so that each block starts as the identity."""
    init_embedding_std: PositiveFloat | None = None
    """Deviation of the initial embedding. Unset, as for a matrix that reads the width."""
    init_head_std: PositiveFloat | None = None
    """The same for an untied head."""
    mup_base_dim: PositiveInt | None = None
    """muP: the dim at which optim.lr was tuned. Rates and initial weights then follow the width."""

    @property
    def network(self) -> NetworkConfig:
        """What the class that runs the blocks needs and allows."""
        return self.blt or self.diffusion or _PLAIN_DECODER

    @property
    def network_sections(self) -> list[str]:
        """The keys that would make it another network than a plain decoder."""
        return list(NETWORK_SECTIONS)

    @property
    def attention_kind(self) -> str | None:
        """The name of the layer that stands for plain attention, if one does."""
        return "latent_attention" if self.mla else None

    def feed_forward_kind(self, layer: int) -> str | None:
        return "experts" if layer in self.expert_layers else None

    @property
    def decoding(self) -> str:
        """The name of the function that generates with it."""
        return "speculative" if self.mtp.depth else self.network.decoding

    @property
    def copies_of_tokens(self) -> int:
        """That a block sends to feed-forwards of each token's own choice. 0 if it is dense."""
        return self.moe.top_k if self.moe else 0

    @property
    def is_sparse(self) -> bool:
        """Whether the work in its blocks depends on what its tokens choose."""
        return self.copies_of_tokens > 0

    @property
    def recurrent_mixers(self) -> list[str]:
        """Each name once. A user's own count among them."""
        return [name for name in dict.fromkeys(self.mixers) if name not in ("attention", NO_MIXER)]

    @property
    def own_mixers(self) -> list[str]:
        return [name for name in self.recurrent_mixers if name not in MIXER_OPTIONS]

    @property
    def mixer_options(self) -> dict[str, MixerOptions]:
        """Of its built-in recurrent mixers, with all their sizes."""
        names = [name for name in self.recurrent_mixers if name in MIXER_OPTIONS]
        return {name: sized_options(name, self.part_options.get(name, {}), self) for name in names}

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer in range(self.n_layers) if self.may_attend(layer)]

    @property
    def has_plain_scores(self) -> bool:
        """Whether attention is a masked softmax and no more, as the fastest kernels need."""
        return not (self.attention_softcap or self.attention_sinks or self.positions == "alibi")

    @property
    def own_parts(self) -> list[str]:
        """The names of the users' parts that it has."""
        others = [name for name in (self.attention_part, self.feed_forward_part) if name]
        return [*self.own_mixers, *others]

    @property
    def shares_contexts(self) -> bool:
        """Whether any number of continuations can be scored as branches of one row.

        A mixer's state would need a copy for each.
        """
        return self.network.has_branches and not self.recurrent_mixers

    @property
    def width_ratio(self) -> float:
        """muP's base width over this model's."""
        return (self.mup_base_dim or self.dim) / self.dim

    @property
    def logit_scale(self) -> float:
        """A tied head learns at the embedding's rate, so muP scales its logits instead."""
        return self.logit_multiplier * (self.width_ratio if self.ties_head else 1)

    @property
    def ties_head(self) -> bool:
        return self.weight_tying and self.heads != "value"

    @property
    def embeds_at_both_ends(self) -> bool:
        """Whether a pipeline's last stage needs the embedding too."""
        return self.ties_head or self.mtp.has_blocks

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.dim // self.n_heads

    @property
    def value_width(self) -> int:
        return self.mla.value_dim if self.mla else self.head_width

    @property
    def rotary_width(self) -> int:
        if self.mla:
            return self.mla.rope_dim
        return int(self.head_width * self.rope_fraction) if self.positions == "rope" else 0

    @property
    def ffn_width(self) -> int:
        if self.ffn_dim:
            return self.ffn_dim
        base = 8 * self.dim // 3 if self.ffn_gated else 4 * self.dim
        width = max(1, int((self.ffn_dim_multiplier or 1) * base))
        return -(-width // self.multiple_of) * self.multiple_of

    @property
    def expert_width(self) -> int:
        return (self.moe and self.moe.expert_dim) or self.ffn_width

    @property
    def feed_forward_layers(self) -> list[int]:
        return [layer for layer in range(self.n_layers) if self.has_feed_forward(layer)]

    @property
    def expert_layers(self) -> list[int]:
        return [layer for layer in self.feed_forward_layers if self.moe and self.moe.is_in(layer)]

    @property
    def dense_layers(self) -> list[int]:
        return sorted({*self.feed_forward_layers} - {*self.expert_layers})

    @property
    def shared_width(self) -> int:
        """Of the feed-forward that every token goes through in a block."""
        return (self.moe.shared_dim or 0) if self.moe else self.ffn_width

    @property
    def active_width(self) -> int:
        """Of all feed-forwards that a token meets in a block."""
        return self.shared_width + self.copies_of_tokens * self.expert_width

    @property
    def hidden_widths(self) -> list[int]:
        """Of each kind of feed-forward that the model has."""
        dense = [self.ffn_width] if self.dense_layers else []
        routed = [self.expert_width, self.moe.shared_dim] if self.moe else []
        return [width for width in (*dense, *routed) if width]

    @property
    def score_scale(self) -> float:
        return self.attention_scale or self.head_width**-0.5

    @property
    def embedding_scale(self) -> float:
        multiplier = self.embedding_multiplier
        return self.dim**0.5 if multiplier == "sqrt_dim" else multiplier

    @property
    def context_length(self) -> int:
        """A run fills in `max_seqlen`; a bare config gets Llama's."""
        return self.max_seqlen or 2048

    @property
    def short_context(self) -> int | None:
        """LongRoPE rotates a row that is longer than this differently, from its first token on."""
        if isinstance(self.rope_scaling, LongRopeScaling):
            return self.rope_scaling.original_max_position_embeddings
        return None

    def padded_vocabulary(self, tokens: int) -> int:
        return -(-tokens // self.vocab_multiple_of) * self.vocab_multiple_of

    def completed(self, tokenizer_size: int, seq_len: int) -> Self:
        """With `vocab_size` and `max_seqlen` filled in, where they are unset."""
        vocab_size = self.vocab_size or self.padded_vocabulary(tokenizer_size)
        max_seqlen = self.max_seqlen or seq_len
        return self.model_copy(update={"vocab_size": vocab_size, "max_seqlen": max_seqlen})

    def mixer_of(self, layer: int) -> str:
        return self.mixers[layer % len(self.mixers)]

    def may_attend(self, layer: int) -> bool:
        """A user's own mixer may be an attention."""
        mixer = self.mixer_of(layer)
        return mixer != NO_MIXER and mixer not in MIXER_OPTIONS

    def has_feed_forward(self, layer: int) -> bool:
        return self.feed_forwards[layer % len(self.feed_forwards)]

    def rotates(self, layer: int) -> bool:
        return self.rope_layers[layer % len(self.rope_layers)]

    def has_value_embedding(self, layer: int) -> bool:
        every = self.value_embedding_every
        is_due = every is not None and (self.n_layers - 1 - layer) % every == 0
        return is_due and self.mixer_of(layer) == "attention"

    def window_of(self, layer: int) -> int | None:
        is_sliding = self.window_pattern[layer % len(self.window_pattern)] == "S"
        return self.sliding_window if is_sliding else None

    def of_layer(self, layer: int) -> Self:
        if self.full_layers is None or self.window_of(layer):
            return self
        return self.model_copy(update=self.full_layers.replacements | {"full_layers": None})

    def of_stack(self, name: StackName) -> "ModelConfig":
        assert self.blt is not None
        return self.blt.stack_of(self, name)

    @property
    def deepest(self) -> int:
        """The most layers in any of its networks."""
        return max(each.n_layers for each in (self, *self.network.other_stacks(self).values()))

    def lends_keys(self, layer: int) -> bool:
        """To the next layer, or to the network."""
        return self.borrows_keys(layer + 1) or self.network.keeps_keys

    def borrows_keys(self, layer: int) -> bool:
        factor = self.kv_share_factor
        return factor is not None and (layer + 1) % factor == 0 and layer < self.n_layers

    def check_has_logits(self) -> None:
        if self.heads == "value":
            raise UserError("This is a reward model, which has no logits. Use its `rewards`.")

    def fitting_expert_ranks(self, ranks: int) -> int:
        """The most of so many ranks that can share out a layer's experts."""
        return math.gcd(ranks, self.moe.n_experts if self.moe else 1)

    def architecture(self) -> dict[str, Any]:
        """What decides the function of given weights. Two spellings of one model are equal."""
        return architecture_of(self, without=NOT_ARCHITECTURE)

    def caveats(self) -> Iterator[str]:
        return idle_key_warnings(self)

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_experts(self)
        check_mtp(self)
        check_model(self)
        return self


def dotted(settings: dict[str, Any]) -> dict[str, Any]:
    """With the keys of its sections, to any depth, in place of those."""
    return leaves(settings, whole=settings.keys() - {*SECTIONS, "mtp", "part_options"})
