"""`model.diffusion`."""

from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from bytelatent.models.network import NetworkConfig, require

if TYPE_CHECKING:
    from bytelatent.models.config import ModelConfig


class DiffusionConfig(NetworkConfig):
    name = "denoiser"
    title = "Block diffusion"
    decoding = "denoising"
    gives_likelihoods = False
    has_pipeline_and_context_axes = False
    keeps_keys = True  # A canvas attends to those of the clean text.
    has_own_mask = True
    has_separate_head = False  # Self-conditioning uses it between two passes too.
    has_peft_format = False
    may_be_added = True

    canvas_length: PositiveInt = 256
    """Tokens that are denoised together."""
    corruption: Literal["uniform", "masked"] = "uniform"
    """What noise puts in a token's place: any id of the vocabulary, or a learned mask."""
    self_conditioning: bool = True
    """A pass is told what the pass before it predicted."""
    canvas_marker: Literal["offset", "norm"] = "offset"
    """What tells a canvas's embeddings from clean ones: a learned vector, or a gainless norm."""
    layer_scales: bool = False
    """A constant multiplies each block's output: one for clean text, and one for a canvas."""

    @property
    def appended_tokens(self) -> int:
        return self.canvas_length

    def check(self, model: "ModelConfig") -> None:
        require(model, self.title, positions="rope", mla=None, kv_share_factor=None)
        if model.attn_impl == "xformers" or model.short_context:
            raise ValueError("Block diffusion has neither xformers nor LongRoPE. Turn that off.")
