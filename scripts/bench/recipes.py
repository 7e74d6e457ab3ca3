"""Converts the recipes in a checkout of another trainer, and counts the reasons for refusals.

  python -m scripts.bench.recipes lingua ~/lingua
  python -m scripts.bench.recipes automodel ~/Automodel --verbose --only '*qwen*' --step
  python -m scripts.bench.recipes megatron ~/Megatron-DeepSpeed

A recipe converts, needs a family or a method that we lack, or is refused for another reason.
With --step, each one that converts also takes a step under +scale=tiny, and the exit status is 1
if one cannot.
"""

import argparse
import contextlib
import io
import logging
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatch
from pathlib import Path

import bytelatent as bl
from bytelatent.convert.conversion import Refusal, convert


@dataclass(frozen=True)
class Source:
    patterns: Sequence[str]
    """Where a checkout keeps its training recipes."""
    skipped: Sequence[str] = ()
    """Files that the patterns match, and that are no training recipes."""
    arguments: Sequence[str] = ()
    """What a user must add to each conversion."""
    mentions: str = ""
    """A regular expression that tells a training script from the others."""


_MEGATRON = r"(pretrain_(gpt|mamba|hybrid|deepseek4)|posttrain_gpt|finetune_(gpt|llama))\.py"
# Some scripts only set sizes, and leave the command to another.
_MEGATRON += r"|SBATCH\.sh|\nbash \S*pretrain_gpt"
# These are parts of those, or run other scripts as tests.
_PARTS = ["*/SRUN.sh", "*/ds_pretrain_gpt2.sh", "*_base_script.sh", "*/st_run.sh"]
SOURCES = {
    "megatron": Source(
        ["examples*/**/*.sh", "*.sh", "scripts/**/*.sh"], _PARTS, mentions=_MEGATRON
    ),
    "mindspeed": Source(
        ["examples/**/*.sh", "tests/**/*.sh"],
        _PARTS,
        mentions=rf"{_MEGATRON}|(train_fsdp2|rlhf_gpt)\.py",
    ),
    "lingua": Source(["apps/**/configs/*.yaml"], ["*/eval.yaml"]),
    "blt": Source(
        ["apps/**/configs/*.yaml", "bytelatent/configs/*.yaml"],
        ["*/eval.yaml"],
        ["data.root_dir=data"],
    ),
    "automodel": Source(
        ["examples/**/*.yaml"],
        ["*/generate/*", "*/data_utils/*", "*/bench_sweep/*", "*_precompute.yaml"],
    ),
}


class Result(StrEnum):
    CONVERTS = "convert"
    LACKING = "need a family or a method that we lack"
    REFUSED = "are refused for another reason"
    STUCK = "convert, but take no step"


@dataclass(frozen=True)
class Outcome:
    result: Result
    reasons: Sequence[str] = field(default_factory=list)


def recipes_in(checkout: Path, source: Source) -> list[Path]:
    found = {path for pattern in source.patterns for path in checkout.glob(pattern)}
    found = {p for p in found if re.search(source.mentions, p.read_text(errors="replace"))}
    return sorted(p for p in found if not any(fnmatch(str(p), each) for each in source.skipped))


def try_converting(recipe: Path, out: Path, arguments: Sequence[str] = ()) -> Outcome:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            convert(str(recipe), [f"out={out}", "overwrite=true", *arguments])
    except Refusal as refusal:
        if refusal.lacking:
            return Outcome(Result.LACKING, refusal.lacking)
        return Outcome(Result.REFUSED, [f"{key}: {why}" for key, why in refusal.reasons.items()])
    except bl.UserError as error:
        return Outcome(Result.REFUSED, [" ".join(str(error).split())])
    return Outcome(Result.CONVERTS)


def try_a_step(experiment: Path) -> Outcome:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        overrides = [f"+experiment={experiment}", "+scale=tiny", f"dump_dir={folder}/run"]
        try:
            bl.Trainer(bl.load_config(overrides)).step()
        except bl.UserError as error:
            return Outcome(Result.STUCK, [" ".join(str(error).split())])
    return Outcome(Result.CONVERTS)


def print_counts(outcomes: dict[str, Outcome], verbose: bool) -> None:
    counts = Counter(outcome.result for outcome in outcomes.values())
    for result in (each for each in Result if counts[each]):
        print(f"\n{counts[result]} {result}")
        names_of = defaultdict(list)
        for name, outcome in outcomes.items():
            if outcome.result is result:
                for reason in outcome.reasons:
                    names_of[reason].append(name)
        for reason, names in sorted(names_of.items(), key=lambda item: -len(item[1])):
            print(f"  {len(names):3}  {reason}")
            if verbose:
                print("".join(f"         {name}\n" for name in names), end="")
    within_reach = len(outcomes) - counts[Result.LACKING]
    print(
        f"\nOf {len(outcomes)} recipes, we have the family and method of {within_reach}, "
        f"and {counts[Result.CONVERTS]} of those convert."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m scripts.bench.recipes",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("source", choices=SOURCES)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", default="*", help="a pattern for the recipes' paths")
    parser.add_argument("--step", action="store_true", help="also take a step at tiny scale")
    parser.add_argument("--verbose", action="store_true", help="name the recipes of each reason")
    arguments = parser.parse_args()
    source = SOURCES[arguments.source]
    recipes = [p for p in recipes_in(arguments.checkout, source) if fnmatch(str(p), arguments.only)]
    if not recipes:
        parser.error(f"{arguments.checkout} has no such recipes in {', '.join(source.patterns)}.")
    logging.disable(logging.WARNING)
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "converted.yaml")
        for recipe in recipes:
            outcome = try_converting(recipe, out, source.arguments)
            if arguments.step and outcome.result is Result.CONVERTS:
                outcome = try_a_step(out)
            outcomes[str(recipe.relative_to(arguments.checkout))] = outcome
    print_counts(outcomes, arguments.verbose)
    sys.exit(any(outcome.result is Result.STUCK for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
