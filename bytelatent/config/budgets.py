"""A run's length, when it is given in tokens or FLOPs rather than in steps."""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from bytelatent.checkpoint.store import Manifest
from bytelatent.config.branches import find_resumed_checkpoint
from bytelatent.config.keys import validate
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.data.config import TokenizerConfig
from bytelatent.data.corpus import config_tokenizer
from bytelatent.models.config import ModelConfig

Values = dict[str, Any]

_LENGTHS = ("steps", "epochs", "tokens", "flops")
_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)"
_MOST_TOKENS = 10**18
_POWERS_OF_TEN = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


def read_count(written: object) -> int | None:
    """A positive number as people write it: 20B, 1.5T, 2e9 or 300_000. None if it is not one."""
    match = re.fullmatch(rf"{_NUMBER} ?([kmbgt]?)", str(written).lower().replace("_", ""))
    if match is None:
        return None
    count = Decimal(match[1]).scaleb(_POWERS_OF_TEN[match[2]])
    return int(count) if count > 0 and count == count.to_integral_value() else None


def with_one_length(values: Values, given: Mapping[str, str]) -> Values:
    """A length on the command line replaces an experiment's, whatever its unit."""
    asked = [key for key in _LENGTHS if key in given and values.get(key) is not None]
    if len(asked) > 1:
        raise UserError(f"{asked[1]} decides the number of {asked[0]}. Give one of the two.")
    return values | {key: None for key in _LENGTHS[1:] if asked and key not in asked}


def with_counted_tokens(values: Values) -> Values:
    """Turns `flops`, a multiple of the parameters or a suffix into a plain number of tokens."""
    written, flops = values.get("tokens"), values.get("flops")
    if isinstance(flops, int | float) and 0 < flops < math.inf:
        _, flops_per_token = _measure_model(values)
        return values | {"tokens": math.ceil(flops / flops_per_token)}
    if flops is not None:
        raise UserError(f"flops={flops} must be a number above 0, as in flops=1e18.")
    if written is None:
        return values
    if multiple := re.fullmatch(rf"{_NUMBER} ?x", str(written).lower()):
        parameters, _ = _measure_model(values)
        return values | {"tokens": math.ceil(Decimal(multiple[1]) * parameters)}
    if (tokens := read_count(written)) is None:
        raise UserError(
            f"tokens={written} is not a number of tokens. Write it as 20B, 1.5T, 300M or 2e9, "
            "or as 20x for twenty times the parameters."
        )
    return values | {"tokens": tokens}


def with_steps_for_tokens(config: RunConfig, ranks: int, saved: Manifest | None) -> RunConfig:
    """The fewest steps that reach `tokens`.

    They count on from the `saved` checkpoint, up to which the batch may have been another.
    """
    if config.tokens is None:
        return config
    if config.tokens > _MOST_TOKENS:
        raise UserError(
            f"{config.tokens:.3g} tokens are more than a run can count. For compute, give flops."
        )
    data, layout = config.data, config.distributed
    data_ranks = max(1, ranks // (layout.tp_size * layout.pp_size * layout.cp_size))
    began_with = saved.config["data"]["global_batch_size"] if saved else None
    rows = data.global_batch_size or began_with or data.batch_size * data_ranks
    data = data.model_copy(update={"global_batch_size": rows})

    done, tokens_done = (saved.step, saved.tokens) if saved else (0, 0)
    rows_left = max(0, -(-(config.tokens - tokens_done) // data.seq_len))
    candidates = range(done + rows_left + 1)
    steps = bisect_left(candidates, data.rows_in(done) + rows_left, lo=done, key=data.rows_in)
    return config.model_copy(update={"steps": steps})


def position_of(config: RunConfig) -> Manifest | None:
    """Of the checkpoint from which a run that is measured in tokens goes on."""
    if config.tokens is None:
        return None
    checkpoint = find_resumed_checkpoint(config.branch_from, config.dump_dir)
    return checkpoint.manifest if checkpoint else None


def _measure_model(values: Values) -> tuple[int, float]:
    """Its parameters, embeddings included, and the FLOPs of training on one token."""
    from bytelatent.models.building import on_meta  # It imports torch.

    model, data = values.get("model"), values.get("data")
    if not (isinstance(model, dict) and isinstance(data, dict)):
        raise UserError("model and data are sections. Write their keys below them.")
    config, length = validate(ModelConfig, model), data.get("seq_len")
    if not isinstance(length, int) or length < 1:
        raise UserError(f"data.seq_len={length} must be a whole number above 0.")
    size = config.vocab_size  # With it, a plan needs no tokenizer.
    if size is None:
        size = config_tokenizer(validate(TokenizerConfig, data["tokenizer"])).vocab_size
    network = on_meta(config.completed(size, length))
    return sum(each.numel() for each in network.parameters()), network.flops_per_token(length)
