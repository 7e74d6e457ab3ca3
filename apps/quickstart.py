"""What scripts/quickstart runs: apps.train, on +experiment=first_model unless another is meant."""

import re
import sys

from apps import train
from apps._cli import run
from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.config.compose import load_config
from bytelatent.config.keys import flatten, validate
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.system.run_folder import RunFolder

_RECIPE = "+experiment=first_model"
# An experiment, a sweep or a folder of configs makes it the same as apps.train.
_CHOOSES_ITS_OWN = re.compile(r"\+*experiment=|-m$|--multirun|-cd|--config-dir")


def main() -> None:
    arguments = sys.argv[1:]
    if not any(_CHOOSES_ITS_OWN.match(each) for each in arguments):
        overrides = [each for each in arguments if "=" in each and not each.startswith("-")]
        if reason := _reason_for_the_plain_recipe(overrides):
            print(f"Running +experiment=quickstart, since {reason}.", file=sys.stderr)
        else:
            sys.argv.insert(1, _RECIPE)
    train.main()


def _reason_for_the_plain_recipe(overrides: list[str]) -> str | None:
    """Runs and command lines that were made for it go on working."""
    plain, fast = _config_or_none(overrides), _config_or_none([_RECIPE, *overrides])
    if plain is None:
        return None
    if fast is None:
        return f"these overrides do not suit {_RECIPE}"
    stored = _stored_config(fast) or _stored_config(plain)
    if stored is None or _distance(stored, fast) < _distance(stored, plain):
        return None
    return f"{plain.dump_dir} holds a run of it. Another name or dump_dir starts the faster recipe"


def _distance(first: RunConfig, second: RunConfig) -> int:
    """The number of keys in which their models differ."""
    others = flatten(second.model)
    return sum(value != others.get(key) for key, value in flatten(first.model).items())


def _stored_config(config: RunConfig) -> RunConfig | None:
    newest, _ = CheckpointStore(RunFolder.at(config.dump_dir).checkpoints).newest_sound()
    return validate(RunConfig, newest.manifest.config) if newest else None


def _config_or_none(overrides: list[str]) -> RunConfig | None:
    """apps.train reports what is wrong with the one that is chosen."""
    try:
        return load_config(overrides)
    except UserError:
        return None


if __name__ == "__main__":
    run(main)
