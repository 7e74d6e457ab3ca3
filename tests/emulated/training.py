"""Small runs on the emulated GPU."""

import bytelatent as bl
from tests.helpers import debug_config
from tests.parallel.layouts import spelt

SMALL = "model.n_layers=2 model.attn_impl=sdpa data.global_batch_size=2 model_dtype=bf16"


def small_trainer(folder, settings):
    """A key without a group is one of `distributed`."""
    quiet = ["eval=none", "data.load_async=false", "logging.freq=100"]
    return bl.Trainer(debug_config(folder, *quiet, *spelt(f"{SMALL} {settings}")))


def watch_steady_update(gpu, folder, settings):
    with small_trainer(folder, settings) as trainer:
        trainer.step()
        with gpu.watch() as seen:
            trainer._loop.update()
    return seen
