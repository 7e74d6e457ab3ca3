"""Says before a run which sources it will read more than once, and how often."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from bytelatent.data.config import DataConfig
from bytelatent.data.examples.plan import Plan
from bytelatent.data.lanes import Mixture

logger = logging.getLogger(__name__)

_MARGIN = 1.05  # Less than this is rounding, or the error of an estimate.
_SOURCES_NAMED = 10
_SAMPLED_DOCUMENTS, _SAMPLED_CHARACTERS = 16, 2048
_MOST_BYTES_A_TOKEN = 16


def warn_of_repeated_text(mixture: Mixture, steps: int) -> None:
    config, passes = mixture.config, {}
    for name, wanted in _tokens_by_source(config, steps).items():
        text_bytes, tokens = mixture.documents[name].size
        if wanted > tokens + text_bytes / _MOST_BYTES_A_TOKEN:  # or no sample is needed
            tokens += _tokens_of_text(mixture, name) if text_bytes else 0
            passes[name] = wanted / max(1, tokens)
    remedy = "Lower its weight or steps, or add data."
    _warn({name: (count, remedy) for name, count in passes.items() if count > _MARGIN})


def warn_of_repeated_examples(plan: Plan, epochs: float, are_asked_for: bool) -> None:
    """The epochs that the user has asked for are no surprise."""
    expected = max(1, epochs) if are_asked_for else 1
    repeated = {
        name: (epochs * each_epoch, _remedy(plan, name, each_epoch))
        for name, each_epoch in plan.repetitions.items()
        if epochs * each_epoch > _MARGIN * expected
    }
    _warn(repeated)


def warn_of_repeats_within_an_epoch(plan: Plan) -> None:
    repeated = {
        name: (each_epoch, _remedy(plan, name, each_epoch))
        for name, each_epoch in plan.repetitions.items()
        if each_epoch > _MARGIN
    }
    _warn(repeated, "in each epoch")


def _remedy(plan: Plan, source: str, passes_an_epoch: float) -> str:
    if passes_an_epoch <= _MARGIN:
        return "Lower steps, or add data."
    return (
        f"Weights are shares of tokens, so it fills {plan.shares[source]:.0%} of each epoch. "
        "Lower its weight, or add data."
    )


def _warn(repeated: Mapping[str, tuple[float, str]], when: str = "in this run") -> None:
    """Source -> its passes, and the remedy."""
    names = sorted(repeated, key=lambda name: -repeated[name][0])
    for name in names[:_SOURCES_NAMED]:
        passes, remedy = repeated[name]
        logger.warning(
            "The source %s will be read about %s times %s. %s", name, _about(passes), when, remedy
        )
    if others := names[_SOURCES_NAMED:]:
        most = _about(repeated[others[0]][0])
        logger.warning("%d more source(s) will be read up to %s times %s.", len(others), most, when)


def _about(passes: float) -> str:
    return f"{passes:,.0f}" if passes >= 10 else f"{passes:.2g}"


def _tokens_by_source(config: DataConfig, steps: int) -> dict[str, float]:
    changes = sorted(step for step in config.sources_after if step < steps)
    tokens: dict[str, float] = defaultdict(float)
    for start, stop in pairwise([0, *changes, steps]):
        rows = config.rows_in(stop) - config.rows_in(start)
        for name, share in config.shares_after(start).items():
            tokens[name] += rows * config.seq_len * share
    return tokens


def _tokens_of_text(mixture: Mixture, name: str) -> float:
    """Estimated from the tokens for each byte in a sample, with BOS and EOS."""
    documents, config = mixture.documents[name], mixture.config
    sampled_tokens = sampled_bytes = 0
    for number in range(0, len(documents), -(-len(documents) // _SAMPLED_DOCUMENTS)):
        if isinstance(document := documents[number], str):
            text = document[:_SAMPLED_CHARACTERS]
            sampled_tokens += len(mixture.tokenizer.encode(text))
            sampled_bytes += len(text.encode(errors="surrogateescape"))
    edges = len(documents) * (config.add_bos + config.add_eos)
    return documents.size[0] * sampled_tokens / max(1, sampled_bytes) + edges
