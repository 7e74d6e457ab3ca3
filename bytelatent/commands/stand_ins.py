"""A run without its files: made-up data of the same shapes, and no weights to read."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bytelatent.config.layouts import changed
from bytelatent.config.schema import RunConfig
from bytelatent.data.config import TokenizerConfig
from bytelatent.run.stand_in import stand_ins_of, words
from bytelatent.system.files import write_rows

_STEPS = 1_000_000  # No update that is counted is then the last.


def with_stand_ins(config: RunConfig, folder: Path) -> RunConfig:
    """The same model, batch and layout, on rows that are as long as the config allows.

    Its data is written into `folder`. `config` has its vocabulary's size and its global batch.
    """
    stand_ins = stand_ins_of(config)
    own_records = (record for each in stand_ins if (record := each.record(config)))
    record = next(own_records, {"text": words(config.data.seq_len // 4)})
    records = [record] * max(64, config.data.rows_per_update)
    write_rows(folder / "stand_in.jsonl", records)
    changes: dict[str, object] = {
        "dump_dir": str(folder / "run"),
        "init_from": None,
        "plugins": [os.path.abspath(os.path.expanduser(file)) for file in config.plugins],
        "steps": _STEPS,
        "epochs": None,
        "data.root_dir": str(folder),
        "data.sources": {"stand_in.jsonl": 1.0},
        "data.sources_after": {},
        "data.split": None,
        "data.text_field": None,
        "data.ramp_up": None,
        "data.load_async": False,
        "data.tokenizer": TokenizerConfig(name="bytes"),
        "data.chat_template": None,
        "lora.load": None,
        "eval.enabled": False,
        "logging.tensorboard": False,
        "logging.wandb": None,
    }
    for stand_in in stand_ins:
        changes |= stand_in.changes(config)
    return changed(config, changes)


@contextmanager
def typical_values(config: RunConfig) -> Iterator[None]:
    """Within it, typical values take the place of what the run's weights would decide."""
    with ExitStack() as stack:
        for stand_in in stand_ins_of(config):
            stack.enter_context(stand_in.typical_values())
        yield
