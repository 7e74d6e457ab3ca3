"""The experiment `large_lm`, as the GPU benchmarks run it."""

from collections.abc import Sequence
from pathlib import Path

import bytelatent as bl
from bytelatent.config.layouts import changed

VOCABULARY = 128_256  # of the tokenizer that the experiment names
WARMUP_STEPS = 5  # the experiment records the allocator's history over its first four


def config(
    folder: Path, updates: int, gpus: int = 1, overrides: Sequence[str] = ()
) -> bl.RunConfig:
    """Its own settings, on the embedded text, with one pass of each GPU in an update.

    The evaluation is off, since it needs data sets and no benchmark lasts until it is due.
    """
    own = bl.load_config(
        [
            "+experiment=large_lm",
            "eval=none",
            f"model.vocab_size={VOCABULARY}",
            f"dump_dir='{folder}'",
            *overrides,
        ]
    )
    embedded = bl.load_config(["+experiment=large_lm", "+scale=tiny"]).data
    changes = {
        "data.root_dir": embedded.root_dir,
        "data.sources": embedded.sources,
        "data.tokenizer": embedded.tokenizer,
        "data.global_batch_size": gpus * own.data.batch_size,
        # Its trace of a few steps would slow a benchmark that is long enough to reach them.
        "profiling.profile_warmup": max(own.profiling.profile_warmup, updates),
    }
    return changed(own, changes)
