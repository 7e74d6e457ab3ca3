"""What the commands do once their arguments are parsed. torch is imported as late as can be."""

import os
from collections.abc import Sequence

from rich.console import Console

from bytelatent.api.preflight import preflight
from bytelatent.config.schema import RunConfig
from bytelatent.core.run_folder import RunFolder
from bytelatent.reporting.logs import logging_to_console
from bytelatent.reporting.run import print_results


def train(configs: Sequence[RunConfig]) -> None:
    """Checks every run, then trains them one after another."""
    console, is_main = Console(highlight=False), os.environ.get("RANK", "0") == "0"
    with logging_to_console(console, is_main):
        for config in configs:
            preflight(config, int(os.environ.get("WORLD_SIZE", 1)))

    import torch

    from bytelatent.api.trainer import Trainer

    for config in configs:
        run = Trainer(config).fit()
        if is_main:
            print_results(RunFolder(run.path), console)
        torch.compiler.reset()  # or a long sweep would reach the limit on recompilations
