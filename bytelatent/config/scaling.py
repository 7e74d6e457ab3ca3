"""The laws by which `+experiment=fast_lm` follows from the depth.

A key whose value is the word `derived` gets it from here. Any other value stands, and the laws
that depend on that key then read it. docs/fast-lm.md lists them.
"""

import math
from collections.abc import Callable
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.core.nested import leaves, look_up, replaced_at

Values = dict[str, Any]

DERIVED = "derived"
_TOKENS_PER_WEIGHT = 15  # of the blocks' matrices
_FEWEST_STEPS = 2000
_ROWS_IN_A_PASS = 8
_LARGE_DIM = 768  # From this width on, a model has heads of 128 and a cap on its logits.
# In tokens. nanochat found the first best for the second, and lets it grow as this power of it.
_NANOCHATS_BATCH, _NANOCHATS_BUDGET, _BATCH_EXPONENT = 2**19, 1.3e9, 0.383
# The run on which the rates were tuned, and the best of them.
_TUNED_DIM, _TUNED_BATCH, _TUNED_STEPS, _TUNED_LR = 128, 1024, 160, 0.007


def with_derived_values(values: Values, only: tuple[str, ...] = ("",)) -> Values:
    """For the keys that begin with any of `only`."""
    laws = _Laws(values)
    for key, value in leaves(values).items():
        if value == DERIVED and key in _LAWS and key.startswith(only):
            values = replaced_at(values, key.split("."), _LAWS[key](laws))
    return values


class _Laws:
    def __init__(self, values: Values) -> None:
        self._values = values

    def _value(self, key: str) -> Any:
        value = look_up(self._values, key.split("."))
        if key == "steps" and self._values.get("tokens"):  # which outranks an experiment's steps
            return self.steps()
        return _LAWS[key](self) if value == DERIVED and key in _LAWS else value

    def _is_given(self, key: str) -> bool:
        return look_up(self._values, key.split(".")) != DERIVED

    def _count(self, key: str) -> int:
        value = self._value(key)
        if not isinstance(value, int) or value < 1:
            raise UserError(f"{key}={value} must be a whole number above 0: other keys follow it.")
        return value

    # The model

    def dim(self) -> int:
        dim = 64 * self._count("model.n_layers")
        return dim if dim < _LARGE_DIM else -(-dim // 128) * 128

    def n_heads(self) -> int:
        """Heads of about 64, or 128 in a large model. RoPE needs their width to be even."""
        dim = self._count("model.dim")
        wanted = self._value("model.head_dim") and self._count("model.head_dim")
        wanted = wanted or (64 if dim < _LARGE_DIM else 128)
        fitting = [heads for heads in range(1, dim) if dim % (2 * heads) == 0] or [1]
        return min(fitting, key=lambda heads: abs(math.log(dim / heads / wanted)))

    def attention_scale(self) -> float:
        """Normed queries and keys bound the scores, so these are made a little sharper."""
        if self._value("model.head_dim"):
            return 1.44 / math.sqrt(self._count("model.head_dim"))
        return 1.44 / math.sqrt(self._count("model.dim") / self._count("model.n_heads"))

    def bigram_rows(self) -> int:
        return 4096 * self._count("model.n_layers")

    def sliding_window(self) -> int | None:
        length = self._count("data.seq_len")
        return length // 4 if length > 1024 else None

    def window_pattern(self) -> str:
        """The last layer and every fourth before it see the whole row."""
        if not self._value("model.sliding_window"):
            return "S"
        layers = range(self._count("model.n_layers"))
        return "".join("S" if from_the_end % 4 else "F" for from_the_end in reversed(layers))

    def logit_softcap(self) -> float | None:
        """In a small model the cap takes more time than it gains."""
        return 15.0 if self._count("model.dim") >= _LARGE_DIM else None

    # The batch, and the length of the run

    def seq_len(self) -> int:
        return min(2048, max(256, _nearest_power_of_two(112 * self._count("model.n_layers"))))

    def batch_size(self) -> int:
        return math.gcd(_ROWS_IN_A_PASS, self._count("data.global_batch_size"))

    def global_batch_size(self) -> int:
        has_length = self._is_given("steps") or self._value("tokens")
        if has_length and self._is_given("data.batch_size"):
            return self._count("data.batch_size")  # These two describe a run of the user's own.
        budget = self._token_budget()
        by_nanochat = _NANOCHATS_BATCH * (budget / _NANOCHATS_BUDGET) ** _BATCH_EXPONENT
        tokens = min(by_nanochat, budget / _FEWEST_STEPS)
        return _nearest_power_of_two(max(1, tokens / self._count("data.seq_len")))

    def steps(self) -> int:
        if tokens := self._value("tokens"):
            return -(-tokens // self._batch_tokens())
        return max(1, self._token_budget() // self._batch_tokens())

    def _token_budget(self) -> int:
        if tokens := self._value("tokens"):
            return tokens
        weights = 12 * self._count("model.n_layers") * self._count("model.dim") ** 2
        return _TOKENS_PER_WEIGHT * weights

    def _batch_tokens(self) -> int:
        return self._count("data.global_batch_size") * self._count("data.seq_len")

    # The optimizer

    def lr(self) -> float:
        """The head's. It rises with the batch, and falls with the width and the length."""
        for_width = (_TUNED_DIM / self._count("model.dim")) ** 0.5
        for_batch = (self._batch_tokens() / _TUNED_BATCH) ** 0.25
        for_length = (_TUNED_STEPS / self._count("steps")) ** 0.25
        return _rounded(min(3 * _TUNED_LR, _TUNED_LR * for_width * for_batch * for_length))

    def beta1(self) -> float:
        """In a short run, the gradient of ten steps ago is already stale."""
        return min(0.8, round(self._count("steps") / 2000, 2))

    def table_epsilon(self) -> float:
        """About the gradient that one token leaves in a row. Weaker evidence moves the row less."""
        return _rounded(0.1 / self._batch_tokens())

    def weight_decay(self) -> float:
        """In a long run, the weights' memory stays the same share of it."""
        return _rounded(min(1, 2500 / self._count("steps")))

    def iterations(self) -> int:
        """Their cost grows with the width and not with the batch, so a small batch gets fewer."""
        return 3 if self._batch_tokens() < 64 * self._count("model.dim") else 5


_LAWS: dict[str, Callable[[_Laws], Any]] = {
    "model.dim": _Laws.dim,
    "model.n_heads": _Laws.n_heads,
    "model.attention_scale": _Laws.attention_scale,
    "model.bigram_rows": _Laws.bigram_rows,
    "model.sliding_window": _Laws.sliding_window,
    "model.window_pattern": _Laws.window_pattern,
    "model.logit_softcap": _Laws.logit_softcap,
    "data.seq_len": _Laws.seq_len,
    "data.batch_size": _Laws.batch_size,
    "data.global_batch_size": _Laws.global_batch_size,
    "steps": _Laws.steps,
    "optim.lr": _Laws.lr,
    "optim.beta1": _Laws.beta1,
    "optim.roles.embedding.epsilon": _Laws.table_epsilon,
    "optim.weight_decay": _Laws.weight_decay,
    "optim.muon.iterations": _Laws.iterations,
}


def _nearest_power_of_two(number: float) -> int:
    return 2 ** round(math.log2(number))


def _rounded(number: float) -> float:
    """To three digits, since people read these in a run's config."""
    return float(f"{number:.3g}")
