"""Trains a model, or resumes the run that is in dump_dir.

The keys that most runs set:
  name=mine                        the run's folder, runs/mine
  +experiment=fast_lm              a whole recipe: sft, dpo, grpo, distill, large_lm, ...
  'data.sources={my_text.txt:1}'   your files or folders, with their weights
  init_from=org/model              start from a hub model, an export or another run
  steps=1000                       updates in the whole run
  data.batch_size=8                rows in a microbatch, on each GPU
  data.seq_len=2048                tokens in a row
  optim.lr=3e-4                    the peak learning rate
  model.n_layers=12                the depth; model.dim is the width
  launcher=slurm                   where it runs; launcher.gpus_per_node=8 on how many GPUs

Commands:
  python -m apps.train                                   the quickstart
  python -m apps.train +experiment=large_lm +scale=tiny  any experiment, shrunk to seconds
  python -m apps.train +experiment=my_run.yaml           your own file, or a run's config.yaml
  python -m apps.train --multirun optim.lr=1e-3,3e-3     a sweep
  python -m apps.train branch_from=runs/a anneal=true steps=1200   an anneal of another run
  python -m apps.train +experiment=large_lm launcher=slurm launcher.nodes=8 launcher.gpus_per_node=8
  torchrun --nproc-per-node 8 -m apps.train +experiment=large_lm

The defaults below are the schema's. An experiment changes them: --cfg shows the result.
"""

import argparse
from collections.abc import Sequence

from apps._cli import parser_for, run
from bytelatent.commands.completion import shell_completion
from bytelatent.commands.training import (
    CONFIG_PARTS,
    INFO_TOPICS,
    TrainCommand,
    overrides_for_files,
)
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.run.posttrain.preview import preview


def main() -> None:
    arguments = _parser().parse_intermixed_args()
    overrides = arguments.overrides
    if arguments.shell_completion:
        shell_completion(overrides)
        return
    if (arguments.resolve or arguments.package) and not arguments.cfg:
        raise UserError("--resolve and --package say how the config is printed. Add --cfg job.")
    part = _take_word(overrides, CONFIG_PARTS) if arguments.cfg else None
    topic = _take_word(overrides, INFO_TOPICS) if arguments.info else None
    files = overrides_for_files(arguments.config_name, arguments.config_path, arguments.config_dir)

    command = TrainCommand([*overrides, *files], arguments.multirun)
    if part:
        command.print_config(part, arguments.package, arguments.resolve)
    elif topic:
        command.print_info(topic)
    elif arguments.preview:
        preview(command.configs()[0], count=3)
    else:
        command.run()


def _parser() -> argparse.ArgumentParser:
    parser = parser_for("train", __doc__, RunConfig)
    switches = {
        ("-m", "--multirun"): "sweep over a,b,c values, or search an interval(a,b)",
        ("-c", "--cfg"): f"print the config, and stop; one of {', '.join(CONFIG_PARTS)} may follow",
        ("--resolve",): "with --cfg, resolve Hydra's own keys too",
        ("-i", "--info"): f"print what Hydra composes; one of {', '.join(INFO_TOPICS)} may follow",
        ("-sc", "--shell-completion"): "with install=bash, print a script for the shell to eval",
        ("--preview",): "print some examples, and stop",
    }
    for flags, meaning in switches.items():
        parser.add_argument(*flags, action="store_true", help=meaning)
    parser.add_argument("-p", "--package", help="with --cfg, print only this section or key")
    parser.add_argument("-cd", "--config-dir", help="a folder with more groups and experiments")
    parser.add_argument("-cn", "--config-name", help="a top-level config of your own")
    parser.add_argument("-cp", "--config-path", help="the folder of that config")
    return parser


def _take_word(overrides: list[str], words: Sequence[str]) -> str:
    """A flag's optional word, which argparse could not tell from an override. The first is the
    default."""
    word = next((each for each in overrides if each in words), None)
    if word:
        overrides.remove(word)
    return word or words[0]


if __name__ == "__main__":
    run(main)
