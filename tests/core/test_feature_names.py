"""Outside its own modules, a feature is named only where it is registered or offered to users.

import-linter sees imports alone. This reads every identifier, so it finds `config.model.blt` too.
"""

import ast
import re
from pathlib import Path

import pytest

import bytelatent

LIBRARY = Path(bytelatent.__file__).parent

# Every feature's keys meet in the schemas and the table of refusals, and other programs' formats
# and recipes have words for all of them.
SHARED = (
    *("core/built_ins.py", "config/schema.py", "config/refusals.py", "models/config.py"),
    *(
        "objectives/config.py",
        "objectives/base_config.py",
        "convert/",
        "pretrained/hf/",
        "pretrained/peft",
    ),
    *("models/architecture.py", "models/checks.py", "models/split_checks.py"),  # of that schema
)
# A feature -> the words that name it, its own modules, and where it is offered to users.
FEATURES = {
    "blt": (
        "blt|patches|patcher|patchers|patching",
        ("models/blt/", "run/blt/"),
        (
            *("api/language_model.py", "config/commands.py", "preparation/config.py"),
            *("commands/model_commands.py", "commands/preparing.py"),
        ),
    ),
    "diffusion": (
        "diffusion|(?<!figure )canvas|canvases|denoiser|denoising",  # matplotlib has a canvas too
        (
            *("models/diffusion/", "run/diffusion/", "objectives/block_diffusion.py"),
            "generation/denoising.py",
        ),
        (
            *("config/commands.py", "commands/model_commands.py", "generation/config.py"),
            # Canvases are one of the kinds of record that an objective may read.
            *("data/examples/encoding.py", "posttrain/recipe.py"),
        ),
    ),
    "distillation": (
        "distill|distillation|teacher",
        (
            "run/distillation/",
            "objectives/distillation",
            "posttrain/teacher.py",
            "posttrain/student_samples.py",
        ),
        # A checkpoint knows the teacher's hash, by which a resume follows it.
        ("checkpoint/store.py", "config/moved_origins.py"),
    ),
    "experts": (
        "moe|experts|router|routers|routing",
        ("models/moe/", "run/experts/", "parallel/experts.py"),
        # The mesh has an axis for them, and a denoiser joins the statistics of its two passes.
        ("parallel/mesh.py", "models/diffusion/denoiser.py"),
    ),
    "post-training": (
        "posttrain|dpo|simpo|grpo|ppo|orm|prm|rollout|rollouts",
        (
            *("posttrain/", "run/posttrain/", "data/examples/"),
            *("run/distillation/", "objectives/distillation_config.py"),
            *("objectives/preference.py", "objectives/policy_gradient.py"),
            *("objectives/process_reward.py", "objectives/online_config.py"),
            "reporting/rollouts.py",
        ),
        (
            *("api/language_model.py", "system/run_folder.py", "reporting/sections.py"),
            *("commands/step_data.py", "reporting/page.py", "__init__.py"),
        ),
    ),
}


def identifiers_in(source):
    """Each as words in lower case."""
    for node in ast.walk(ast.parse(source)):
        for field in ("id", "attr", "name", "arg", "module"):
            if isinstance(identifier := getattr(node, field, None), str):
                words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", identifier)
                yield " ".join(words).lower()


@pytest.mark.parametrize("feature", FEATURES)
def test_shared_code_names_no_feature(feature):
    pattern, own, offered = FEATURES[feature]
    naming = {
        str(file.relative_to(LIBRARY))
        for file in LIBRARY.rglob("*.py")
        if any(re.search(rf"\b({pattern})\b", each) for each in identifiers_in(file.read_text()))
    }
    assert {file for file in naming if not file.startswith((*SHARED, *own, *offered))} == set()
    assert [file for file in offered if file not in naming] == [], "These need no exception."
