"""Shows examples as the model is trained on them."""

from itertools import groupby

from rich.console import Console
from rich.text import Text

from bytelatent.data.examples.example import UNSCORED, Example
from bytelatent.data.examples.plan import Plan
from bytelatent.data.repetition import warn_of_repeats_within_an_epoch
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.posttrain.recipe import Recipe
from bytelatent.system.display import printable

_BRANCHES = {1: "\n-- chosen --\n", 2: "\n-- rejected --\n"}


def print_preview(recipe: Recipe, plan: Plan, count: int, console: Console) -> None:
    legends = {
        "demonstrations": "what is supervised",
        "canvases": "what is denoised",
        "pairs": "what is scored",
        "outcomes": "the token at which each side is judged",
        "steps": "where each step is judged",
    }
    warn_of_repeats_within_an_epoch(plan)
    kind = recipe.objective.reads
    legend = f" ⟦Brackets⟧ mark {legends[kind]}." if kind in legends else ""
    console.print(f"{plan.examples:,} examples in {len(plan):,} rows an epoch.{legend}")
    keys = [key for row in range(min(count, len(plan))) for key in plan.keys_of(row)]
    for source, number in keys[:count]:
        store = plan.sources[source].store
        heading = f"\n{store.note(number)['place']}: {len(store[number])} tokens"
        console.print(Text(heading, "bold"), soft_wrap=True)
        console.print(_marked(store[number], recipe), soft_wrap=True)


def _marked(example: Example, recipe: Recipe) -> Text:
    text, kind = Text(), recipe.objective.reads
    for branch, group in groupby(example.cells.tolist(), key=lambda cell: cell[2]):
        tokens, targets, _ = map(list, zip(*group, strict=True))
        marks = [target != UNSCORED and kind != "prompts" for target in targets]
        if kind in ("demonstrations", "pairs"):  # a cell predicts the token after it
            tokens, marks = (
                tokens + targets[-1:] * marks[-1],
                [False, *marks][: len(tokens) + marks[-1]],
            )
        if kind == "steps":  # all of the placeholder, which may be several tokens
            width = len(recipe.tokenizer.encode(getattr(recipe.objective, "placeholder", "")))
            marks = [any(marks[place : place + width]) for place in range(len(marks))]
        text.append(_BRANCHES.get(branch, ""), "dim")
        for is_marked, run in groupby(zip(tokens, marks, strict=True), key=lambda pair: pair[1]):
            piece = spelt([token for token, _ in run], recipe.tokenizer)
            text.append(f"⟦{piece}⟧" if is_marked else piece, "green" if is_marked else "")
    return text


def spelt(tokens: list[int], tokenizer: Tokenizer) -> str:
    """With the special ones, and without the codes that control a terminal."""
    specials = tokenizer.specials
    text = "".join(
        "".join(map(specials.__getitem__, run)) if is_special else tokenizer.decode(list(run))
        for is_special, run in groupby(tokens, key=specials.__contains__)
    )
    return printable(text)
