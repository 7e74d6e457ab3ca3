"""The published recipes. BYTELATENT_CHECKOUTS names a folder with the projects in FOLDERS."""

import json
import math
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

from bytelatent.models.building import parameter_shapes
from scripts.bench.recipes import SOURCES, Result, recipes_in, try_a_step, try_converting
from tests.convert.published_models import PUBLISHED

pytestmark = pytest.mark.exhaustive
PAGE = Path(__file__).parents[2] / "docs" / "converting.md"
# A project's folder -> its name for scripts.bench.recipes.
FOLDERS = {
    "lingua": "lingua",
    "blt": "blt",
    "Automodel": "automodel",
    "Megatron-LM": "megatron",
    "Megatron-DeepSpeed": "megatron",
    "MindSpeed-LLM": "mindspeed",
}
VOCAB_SIZE = 128_256
SCRIPTS = {f"{above}/{name}": x for above, some in PUBLISHED.items() for name, x in some.items()}
OTHER_RECIPES = [
    "lingua/apps/main/configs/llama_7B.yaml",
    "lingua/apps/mamba/configs/mamba_1b.yaml",
    "lingua/apps/mtp/configs/debug.yaml",
    "blt/bytelatent/configs/entropy_model.yaml",
    "Automodel/examples/llm_benchmark/qwen/qwen3_moe_30b_te_fp8.yaml",
    "Automodel/examples/llm_finetune/gpt_oss/gpt_oss_20b_peft.yaml",
    "Automodel/examples/llm_finetune/llama3_2/llama3_2_1b_squad.yaml",
    "Automodel/examples/llm_kd/llama3_2/llama3_2_1b_kd.yaml",
    "Megatron-DeepSpeed/examples_deepspeed/MoE/ds_pretrain_gpt_1.3B_MoE128.sh",
    "MindSpeed-LLM/examples/fsdp2/gpt_oss/tune_gpt_oss_20b_varlen_fsdp2_A3.sh",
    "MindSpeed-LLM/tests/st/shell_scripts/dpo_qwen3_8b_tp2_pp1_cyclic_pairwise.sh",
]


def published(name):
    path = Path(os.environ.get("BYTELATENT_CHECKOUTS", "/nowhere"), name)
    if not path.exists():
        pytest.skip(f"BYTELATENT_CHECKOUTS has no {name}.")
    return path


def count_parameters(model):
    return sum(map(math.prod, parameter_shapes(model).values()))


@pytest.mark.parametrize(("folder", "source"), FOLDERS.items())
def test_the_page_has_the_counts_of_each_checkout(folder, source, out):
    recipes = recipes_in(published(folder), SOURCES[source])
    results = Counter(try_converting(r, out, SOURCES[source].arguments).result for r in recipes)
    cells = rf"^\| \S+/{folder}, \w+ \| `{source}` \| (\d+) \| (\d+) \| (\d+) \|"
    row = re.search(cells, PAGE.read_text(), re.MULTILINE)
    counts = (len(recipes), len(recipes) - results[Result.LACKING], results[Result.CONVERTS])
    assert tuple(map(int, row.groups())) == counts


@pytest.mark.parametrize(
    ("folder", "pattern", "arguments"),
    [
        ("lingua", "apps/[mf]*/**/configs/*.yaml", [f"model.vocab_size={VOCAB_SIZE}"]),
        ("blt", "bytelatent/configs/entropy_model.yaml", ["data.root_dir=data"]),
        ("Automodel", "examples/llm_pretrain/nanogpt_pretrain.yaml", ["data.sources={web:1}"]),
    ],
)
def test_a_model_has_as_many_parameters_as_the_sources_own(folder, pattern, arguments, converted):
    checkout, ours = published(folder), {}
    for recipe in (each for each in checkout.glob(pattern) if each.stem != "eval"):
        model = converted(recipe, *arguments).model
        ours[str(recipe.relative_to(checkout))] = count_parameters(model)
    script = Path(__file__).with_name("their_parameters.py")
    command = [sys.executable, "-B", script, FOLDERS[folder], str(VOCAB_SIZE), *ours]
    result = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ours and ours == json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_scripts_model_has_as_many_parameters_as_the_published_one(script, converted):
    family, settings = SCRIPTS[script]
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    # The routers' selection biases are buffers, and transformers builds no MTP module.
    biases = sum(x.numel() for name, x in theirs.named_buffers() if "correction_bias" in name)
    without_mtp = ["model.mtp.depth=0", "model.mtp.loss_weight=null"]
    ours = converted(published(script), *without_mtp)
    # A run takes these from its tokenizer and its rows, if the script leaves them open.
    sizes = {
        "vocab_size": ours.model.vocab_size or config.vocab_size,
        "max_seqlen": ours.model.max_seqlen or ours.data.seq_len,
    }
    assert count_parameters(ours.model.model_copy(update=sizes)) == theirs.num_parameters() + biases


@pytest.mark.parametrize("recipe", [*SCRIPTS, *OTHER_RECIPES])
def test_a_recipe_takes_a_step_at_tiny_scale(recipe, out):
    source = SOURCES[FOLDERS[recipe.partition("/")[0]]]
    for outcome in (try_converting(published(recipe), out, source.arguments), try_a_step(out)):
        assert outcome.result is Result.CONVERTS, outcome.reasons
