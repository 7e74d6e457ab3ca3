"""`model.diffusion`."""

from typing import Literal

from pydantic import PositiveInt

from bytelatent.core.schema import Section


class DiffusionConfig(Section):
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
