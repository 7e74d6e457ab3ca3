"""How a model is held for inference, and how its tokens are chosen."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from bytelatent.core.errors import UserError
from bytelatent.core.inference import InferenceConfig
from bytelatent.core.schema import Section
from bytelatent.models.config import ModelConfig
from bytelatent.models.split_checks import check_expert_split, check_tensor_split

CANNOT_SCORE = (
    "A block-diffusion model gives no log-likelihood of a text, only its samples. Use a task that "
    "generates, such as gsm8k, or held-out examples."
)


class GeneratorConfig(InferenceConfig):
    draft_tokens: NonNegativeInt | None = None
    """Tokens that MTP drafts in each step. Unset, model.mtp.depth. 0 turns drafting off."""
    max_seqlen: PositiveInt | None = None
    """Most tokens of a prompt and its continuation together. Unset, the model's own max_seqlen."""

    @staticmethod
    def among(section: InferenceConfig) -> "GeneratorConfig":
        """From a section that has these keys and others."""
        return GeneratorConfig(**section.model_dump(include=set(GeneratorConfig.model_fields)))

    def check_layout(self, model: ModelConfig, ranks: int, section: str = "") -> None:
        check_tensor_split(model, self.tp_size, f"{section}tp_size")
        if ranks % (self.tp_size * self.ep_size):
            sizes = {"tp_size": self.tp_size, "ep_size": self.ep_size}
            asked = " x ".join(f"{section}{key}={n}" for key, n in sizes.items() if n > 1)
            raise UserError(
                f"{asked} does not divide the {ranks} rank(s) that would "
                "hold the model. Lower it, or start a multiple of that many: with "
                "torchrun --nproc-per-node, or for a run's evaluations with async_eval_gpus."
            )
        check_expert_split(model, self.ep_size, ranks // self.tp_size, f"{section}ep_size")


class Denoising(Section):
    steps: PositiveInt = 48
    """Block diffusion: most passes over a canvas."""
    entropy_bound: NonNegativeFloat = 0.1
    """A pass accepts its surest tokens until their entropies add up to this, in nats."""
    first_temperature: PositiveFloat = 0.8
    """The temperature falls linearly from this, unless `temperature` fixes it."""
    last_temperature: PositiveFloat = 0.4
    """Toward this."""
    stop_entropy: NonNegativeFloat = 0.005
    """A canvas is done once it repeats with a mean entropy below this."""

    def temperature(self, steps_left: int) -> float:
        fall = self.first_temperature - self.last_temperature
        return self.last_temperature + fall * steps_left / self.steps


class Sampling(Section):
    max_new_tokens: PositiveInt = 128
    """Most tokens in a continuation."""
    temperature: NonNegativeFloat = 0.0
    """0 always takes the likeliest token; in block diffusion, it follows `denoising`."""
    top_k: PositiveInt | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the fewest tokens whose probabilities reach this."""
    draw: Literal["race", "by_rank"] | None = None
    """How a seed picks tokens. Unset, race for a vocabulary of 8,192 or more, else by_rank."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a continuation, and are left out of it."""
    end_tokens: list[NonNegativeInt | str] = []
    """Ids or spellings of tokens that end a continuation, as the tokenizer's own end tokens do."""
    denoising: Denoising = Denoising()

    def check_for(self, model: ModelConfig) -> None:
        settles_drafts = not model.network.gives_likelihoods
        if settles_drafts and (self.top_k or self.top_p < 1):
            raise UserError(
                "Block diffusion samples from whole distributions. Leave out top_k and top_p; "
                "denoising.entropy_bound decides what it keeps."
            )
        if not settles_drafts and self.denoising != Denoising():
            raise UserError("denoising is for block-diffusion models. Leave it out.")
