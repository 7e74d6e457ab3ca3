"""Checks and sizes a run without starting it, and without its data.

  python -m apps.plan +experiment=bloom_3d gpu=A100
  python -m apps.plan +experiment=large_lm model.vocab_size=128256 world_size=64 layouts=5
  python -m apps.plan +experiment=large_lm model.vocab_size=128256 world_size=8 emulate=true

It takes the overrides of apps.train, and the keys below.
"""

from apps._cli import parser_for, run
from bytelatent.config.commands import load_plan_command
from bytelatent.planning.config import PlanConfig


def main() -> None:
    overrides = parser_for("plan", __doc__, PlanConfig).parse_args().overrides
    config, settings = load_plan_command(overrides)

    from bytelatent.commands.planning import plan  # torch takes seconds to import

    plan(config, settings)


if __name__ == "__main__":
    run(main)
