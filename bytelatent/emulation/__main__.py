"""Runs a Python program, and the processes that it starts, on an emulated H100.

  python -m bytelatent.emulation my_script.py
  python -m bytelatent.emulation --ranks 8 -m apps.train +experiment=large_lm name=trial steps=4

All of torch's CUDA host code runs, and the kernels do nothing. So this shows whether a program
starts, fits and ends, but its losses, scores, weights and speeds mean nothing.
"""

import argparse
import os
import runpy
import sys
from contextlib import ExitStack

from bytelatent.core.errors import UserError
from bytelatent.emulation.building import emulating_environment
from bytelatent.system.gpus import is_emulated


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bytelatent.emulation",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--ranks", type=int, help="be rank 0 of so many, of which no other runs")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARGUMENTS]")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="FILE [ARGUMENTS]")
    arguments = parser.parse_args()
    if not (arguments.module or arguments.script):
        parser.error("name a script, or a module after -m")
    if arguments.ranks is not None and arguments.ranks < 1:
        parser.error("--ranks must be 1 or more")

    if not is_emulated():
        print("This GPU is emulated: its losses, scores and speeds mean nothing.", file=sys.stderr)
        # The stub must be loaded before NVIDIA's libraries, so Python starts again.
        try:
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], emulating_environment())
        except UserError as error:
            parser.exit(2, f"error: {error}\n")

    with ExitStack() as stack:
        if arguments.ranks:
            _join_absent_peers(stack, arguments.ranks)
        sys.argv = arguments.module or arguments.script
        if arguments.module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
            runpy.run_path(sys.argv[0], run_name="__main__")


def _join_absent_peers(stack: ExitStack, ranks: int) -> None:
    from bytelatent.emulation.peers import as_rank
    from bytelatent.emulation.values import ComputingOnTheHost

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE="1")
    stack.enter_context(as_rank(0, ranks))
    stack.enter_context(ComputingOnTheHost())


if __name__ == "__main__":
    main()
