"""The published recipes. BYTELATENT_CHECKOUTS names a folder with lingua, blt and Automodel."""

import json
import math
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from bytelatent.models.building import parameter_shapes
from scripts.bench.recipes import SOURCES, Result, recipes_in, try_converting

pytestmark = pytest.mark.exhaustive
PAGE = Path(__file__).parents[2] / "docs" / "converting.md"
FOLDERS = {"lingua": "lingua", "blt": "blt", "automodel": "Automodel"}
VOCAB_SIZE = 128_256


def checkout_of(source):
    folder = Path(os.environ.get("BYTELATENT_CHECKOUTS", "/nowhere"), FOLDERS[source])
    if not folder.is_dir():
        pytest.skip(f"BYTELATENT_CHECKOUTS has no {FOLDERS[source]}.")
    return folder


@pytest.mark.parametrize("source", FOLDERS)
def test_the_page_has_the_counts_of_each_checkout(source, out):
    recipes = recipes_in(checkout_of(source), SOURCES[source])
    results = Counter(try_converting(r, out, SOURCES[source].arguments).result for r in recipes)
    row = re.search(rf"^\| `{source}` \|.*?\| (\d+) \| (\d+) \| (\d+) \|", PAGE.read_text(), re.M)
    counts = (len(recipes), len(recipes) - results[Result.LACKING], results[Result.CONVERTS])
    assert tuple(map(int, row.groups())) == counts


@pytest.mark.parametrize(
    ("source", "pattern", "arguments"),
    [
        ("lingua", "apps/[mf]*/**/configs/*.yaml", [f"model.vocab_size={VOCAB_SIZE}"]),
        ("blt", "bytelatent/configs/entropy_model.yaml", ["data.root_dir=data"]),
        ("automodel", "examples/llm_pretrain/nanogpt_pretrain.yaml", ["data.sources={web:1}"]),
    ],
)
def test_a_model_has_as_many_parameters_as_the_sources_own(source, pattern, arguments, converted):
    checkout, ours = checkout_of(source), {}
    for recipe in (each for each in checkout.glob(pattern) if each.stem != "eval"):
        shapes = parameter_shapes(converted(recipe, *arguments).model)
        ours[str(recipe.relative_to(checkout))] = sum(map(math.prod, shapes.values()))
    script = Path(__file__).with_name("their_parameters.py")
    command = [sys.executable, "-B", script, source, str(VOCAB_SIZE), *ours]
    result = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ours and ours == json.loads(result.stdout.splitlines()[-1])
