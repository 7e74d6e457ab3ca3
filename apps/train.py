"""Trains a model, or resumes the run that is in dump_dir.

  python -m apps.train                                   the quickstart
  python -m apps.train +experiment=large_lm +scale=tiny  any experiment, shrunk to seconds
  python -m apps.train +experiment=my_run.yaml           your own file, or a run's config.yaml
  python -m apps.train --multirun optim.lr=1e-3,3e-3     a sweep
  torchrun --nproc-per-node 8 -m apps.train +experiment=large_lm

The defaults below are the schema's. An experiment changes them: --cfg shows the result.
"""

import json
import os

from apps._cli import parser_for, run
from bytelatent.config.compose import load_config, to_yaml
from bytelatent.config.schema import RunConfig
from bytelatent.config.sweeps import expand


def main() -> None:
    parser = parser_for("train", __doc__, RunConfig)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over a,b,c values")
    parser.add_argument("-c", "--cfg", action="store_true", help="print the config, and stop")
    parser.add_argument("-cd", "--config-dir", help="a folder with more groups and experiments")
    arguments = parser.parse_intermixed_args()
    # Hydra's own spelling is `--cfg job`.
    overrides = [each for each in arguments.overrides if not (arguments.cfg and each == "job")]
    if arguments.config_dir:
        folder = json.dumps(f"file://{os.path.abspath(arguments.config_dir)}", ensure_ascii=False)
        overrides.append(f"hydra.searchpath=[{folder}]")
    configs = expand(overrides) if arguments.multirun else [load_config(overrides)]
    if arguments.cfg:
        print("---\n".join(map(to_yaml, configs)), end="")
        return

    from bytelatent.api.commands import train

    train(configs)


if __name__ == "__main__":
    run(main)
