"""Trains a model, or resumes the run that is in dump_dir.

  python -m apps.train                                   the quickstart
  python -m apps.train +experiment=large_lm +scale=tiny  any experiment, shrunk to seconds
  python -m apps.train +experiment=my_run.yaml           your own file, or a run's config.yaml
  python -m apps.train --multirun optim.lr=1e-3,3e-3     a sweep
  python -m apps.train +experiment=large_lm launcher=slurm launcher.nodes=8 launcher.gpus_per_node=8
  torchrun --nproc-per-node 8 -m apps.train +experiment=large_lm

The defaults below are the schema's. An experiment changes them: --cfg shows the result.
"""

import os
import re

from apps._cli import parser_for, run
from bytelatent.api.launching import train
from bytelatent.config.compose import load_config, to_yaml
from bytelatent.config.overrides import quoted
from bytelatent.config.schema import RunConfig
from bytelatent.config.sweeps import load_sweep
from bytelatent.core.errors import UserError
from bytelatent.run.posttrain.preview import preview


def main() -> None:
    parser = parser_for("train", __doc__, RunConfig)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over a,b,c values")
    parser.add_argument("-c", "--cfg", action="store_true", help="print the config, and stop")
    parser.add_argument("-cd", "--config-dir", help="a folder with more groups and experiments")
    parser.add_argument("--preview", action="store_true", help="print some examples, and stop")
    arguments = parser.parse_intermixed_args()
    # Hydra's own spelling is `--cfg job`.
    overrides = [each for each in arguments.overrides if not (arguments.cfg and each == "job")]
    for_hydra = [each for each in overrides if re.match(r"[+~]*hydra[./](?!searchpath)", each)]
    if for_hydra and not arguments.multirun:
        raise UserError(f"{for_hydra[0]} is for Hydra's launchers, which need --multirun.")
    overrides = [each for each in overrides if each not in for_hydra]
    if arguments.config_dir:
        overrides.append(
            f"hydra.searchpath=[{quoted(f'file://{os.path.abspath(arguments.config_dir)}')}]"
        )
    configs = load_sweep(overrides) if arguments.multirun else [load_config(overrides)]
    if arguments.cfg:
        print("---\n".join(map(to_yaml, configs)), end="")
    elif arguments.preview:
        preview(configs[0], count=3)
    else:
        train(configs, for_hydra)


if __name__ == "__main__":
    run(main)
