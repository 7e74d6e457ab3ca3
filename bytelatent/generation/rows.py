"""What every way of decoding is given."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bytelatent.core.inference import InferenceConfig
from bytelatent.generation.prefix_tree import PrefixMemory

# After each pass over a draft: a row, its likeliest tokens, and which of those were accepted.
Watch = Callable[[int, list[int], list[bool]], None]


@dataclass(frozen=True)
class DecodingOptions:
    max_tokens: int = InferenceConfig().max_tokens
    """That the cache holds. A row that needs more goes alone."""
    limits: Sequence[int] | None = None
    """Each row's most new tokens, where those are fewer than `max_new_tokens`."""
    memory: PrefixMemory | None = None
    """Keeps finished rows for a later call whose prompts go on from them."""
    on_log_prob: Callable[[int, float], None] | None = None
    """Is told the row and the log-probability of each token, before that is yielded."""


@dataclass(eq=False)
class Row:
    """A text that is being continued."""

    number: int
    prompt: list[int]
    stream: random.Random
    """Its own, so that no other row changes its samples."""
    left: int
    """Most tokens that it may still get. 0 once it has finished."""
    tokens: list[int] = field(default_factory=list)
