"""Mixtures of experts: what they compute (`model.moe`), and how they train (`model.routing`)."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from bytelatent.core.schema import Section
from bytelatent.models.network import require

if TYPE_CHECKING:
    from bytelatent.models.config import ModelConfig


class MoeConfig(Section):
    n_experts: Annotated[int, Field(ge=2)] = 8
    """Routed experts in each layer."""
    top_k: PositiveInt = 2
    """Experts that each token goes to."""
    expert_dim: PositiveInt | None = None
    """Width of an expert. Unset, that of the dense feed-forward."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """Turns the router's logits into scores."""
    normalize: bool = True
    """Divide the chosen experts' scores by their sum."""
    scale: PositiveFloat = 1.0
    """Multiplies the routed experts' output."""
    selection_bias: bool = False
    """A bias for each expert that sways the choice, but not the weights. No gradient moves it."""
    n_groups: PositiveInt = 1
    """The experts form so many groups."""
    group_score: Literal["best_two", "best"] = "best_two"
    """A group is as good as the sum of its two best scores, or as in DeepSeek-V2 as its best."""
    top_groups: PositiveInt = 1
    """A token chooses only within so many of its best groups."""
    biases: bool = False
    """In the router and in the routed experts' matrices."""
    swiglu_limit: PositiveFloat | None = None
    """gpt-oss's activation: g * sigmoid(1.702 g) * (u + 1), with g and u clamped to this."""

    shared_dim: PositiveInt | None = None
    """Width of a feed-forward that every token goes through as well: all shared experts in one."""
    shared_gate: bool = False
    """Each token weighs that one by a sigmoid."""

    branch_norms: bool = False
    """It, the routed experts and the router each normalise for themselves, as in Gemma 4."""
    first_dense: NonNegativeInt = 0
    """So many leading layers have a dense feed-forward."""
    every: PositiveInt = 1
    """Only every n-th layer has experts."""
    dense_layers: list[NonNegativeInt] = []
    """Other layers that stay dense, counted from 0."""

    def is_in(self, layer: int) -> bool:
        is_due = layer >= self.first_dense and (layer + 1) % self.every == 0
        return is_due and layer not in self.dense_layers

    def caveats(self) -> Iterator[str]:
        if self.top_k == 1 and self.normalize:
            yield (
                "One normalised score is always 1, so the loss cannot train the routers. "
                "Set model.moe.normalize=false."
            )

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.top_k > self.n_experts:
            raise ValueError(
                f"model.moe.top_k={self.top_k} is more than model.moe.n_experts={self.n_experts}. "
                "Lower it, or add experts."
            )
        if self.n_experts % self.n_groups or self.top_groups > self.n_groups:
            raise ValueError(
                f"model.moe.n_groups={self.n_groups} must divide the {self.n_experts} experts, "
                f"and be at least model.moe.top_groups={self.top_groups}."
            )
        if self.top_k > (open_to_it := self.top_groups * self.n_experts // self.n_groups):
            raise ValueError(
                f"model.moe.top_k={self.top_k} is more than the {open_to_it} experts in a token's "
                "groups. Lower it, or raise model.moe.top_groups."
            )
        if self.group_score == "best" and self.n_groups == 1:
            raise ValueError("model.moe.group_score needs groups. Set model.moe.n_groups.")
        if self.branch_norms and (self.shared_gate or not self.shared_dim):
            raise ValueError("model.moe.branch_norms needs a shared_dim, and no shared_gate.")
        if self.shared_gate and not self.shared_dim:
            raise ValueError(
                "model.moe.shared_gate has nothing to weigh. Set model.moe.shared_dim."
            )
        return self


class RoutingConfig(Section):
    decisive_on_resume = ("*",)

    balance_loss: NonNegativeFloat = 0.0
    """Weight of each layer's loss for uneven routing within a row, which is 1 when it is even."""
    device_balance_loss: NonNegativeFloat = 0.0
    """The same for the groups of experts, of which DeepSeek-V2 has one on each device."""
    communication_loss: NonNegativeFloat = 0.0
    """The same for the number of tokens that go to each group."""
    z_loss: NonNegativeFloat = 0.0
    """Weight of each layer's mean squared logsumexp of the router's logits."""
    bias_rate: NonNegativeFloat = 0.0
    """Each update moves each expert's selection bias by this, toward an even load."""
    capacity_factor: PositiveFloat | None = None
    """An expert takes at most this times its even share of a row. Unset, nothing is dropped."""
    input_jitter: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The router's input is multiplied by uniform noise within this of 1."""
    logit_noise: NonNegativeFloat = 0.0
    """Deviation of normal noise on the router's logits."""
    frozen: bool = False
    """The routers' weights do not train."""
    force_balance: bool = False
    """For benchmarks: tokens go to the experts in turn, whatever the router says."""

    @property
    def differs_from_inference(self) -> bool:
        """Whether training gives a token other experts than scoring it would."""
        return any((self.capacity_factor, self.input_jitter, self.logit_noise, self.force_balance))


def check_experts(model: "ModelConfig") -> None:
    """Raises a `ValueError` if the two sections do not suit the model or each other."""
    if model.moe is None and model.routing != RoutingConfig():
        raise ValueError("model.routing does nothing without experts. Set model.moe.n_experts.")
    if model.moe and not model.expert_layers:
        raise ValueError(
            "No layer has experts. Change model.moe.first_dense, every or dense_layers, "
            "or set model.moe=null."
        )
    if model.moe and max(model.moe.dense_layers, default=0) >= model.n_layers:
        raise ValueError("model.moe.dense_layers counts from 0, and must stay below n_layers.")
    if model.moe and model.moe.shared_dim and model.ffn_bias:
        raise ValueError("A shared expert has no biases. Set model.ffn_bias=false.")
    if model.moe and model.moe.swiglu_limit:
        require(model, "model.moe.swiglu_limit", activation="silu", ffn_gated=True)
    for key in model.routing.changed_keys(("device_balance_loss", "communication_loss")):
        if model.moe and model.moe.n_groups == 1:
            raise ValueError(f"model.routing.{key} needs groups. Set model.moe.n_groups.")
    if model.moe and model.routing.bias_rate and not model.moe.selection_bias:
        raise ValueError(
            "model.routing.bias_rate has no bias to move. Set model.moe.selection_bias=true."
        )
