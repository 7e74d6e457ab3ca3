"""Every experiment takes steady steps in bf16, and its model generates and scores.

The tests share what they compile, unless compiling is what they are about.
"""

import json
import os

import pytest
import torch

from bytelatent.commands.emulated_updates import emulated_run
from bytelatent.config.compose import load_config
from bytelatent.emulation.counts import WARMUP_UPDATES
from bytelatent.emulation.events import watch
from scripts.bench.gpu_memory import EXPERIMENTS
from tests.emulated.steady import (
    IN_BF16,
    assert_infers,
    assert_steady,
    later_updates,
    waits_for_scores,
)
from tests.helpers import run_app
from tests.posttrain.runs import source

pytestmark = pytest.mark.emulated

# An experiment that samples -> the passes that score its samples.
SCORING_PASSES = {"grpo": 1, "ppo": 2, "online_dpo": 1}
SHALLOW = "model.n_layers=2"
OWN_SETTINGS = {
    "hybrid": ["model.mixers=[gated_deltanet,attention]"],
    "blt_1b": ["model.blt.patcher.threshold=1"],  # in place of training an entropy model first
    **{name: ["objective.rollout.max_new_tokens=4"] for name in SCORING_PASSES},
}


def settings_of(experiment):
    return [f"+experiment={experiment}", SHALLOW, *OWN_SETTINGS.get(experiment, [])]


@pytest.mark.parametrize("experiment", [name for name in EXPERIMENTS if name not in SCORING_PASSES])
def test_an_update_neither_waits_nor_compiles(experiment, tmp_path):
    seen = later_updates(tmp_path, settings_of(experiment), ranks=2)
    assert_steady(seen, attends=experiment not in ("mamba", "fast_rnn"))


def test_gpt_oss_with_a_further_token_neither_waits_nor_compiles(tmp_path):
    settings = ["model=gpt_oss_20b", SHALLOW, "model.mtp.depth=1", "data.doc_masking=true"]
    assert_steady(later_updates(tmp_path, settings, ranks=2))


@pytest.mark.parametrize("experiment", SCORING_PASSES)
def test_rl_waits_once_for_a_few_tokens_and_once_for_each_models_scores(experiment, tmp_path):
    seen = later_updates(tmp_path, settings_of(experiment), ranks=4, updates=2)
    assert waits_for_scores(seen) == 2 * SCORING_PASSES[experiment]
    assert_steady(seen, waits=2 * (1 + SCORING_PASSES[experiment]))


def test_the_later_losses_neither_wait_nor_compile(tmp_path):
    """With a separate job to sample, and no reference, nothing at all is left to wait for."""
    settings = [*settings_of("grpo"), "objective=gspo", "objective.rollout.gpus=1"]
    settings += ["objective.max_staleness=1", "objective.importance_sampling.mode=sequence_mask"]
    settings += ["objective.share_prompts=true"]
    assert_steady(later_updates(tmp_path, settings, ranks=2, updates=2))


@pytest.mark.parametrize(
    "experiment",
    ["large_lm", "bloom_3d", "blt_1b", "diffusion_gemma_gsm8k", "minimax_m2_hellaswag"],
)
def test_each_kind_of_model_generates_and_scores(experiment):
    assert_infers(settings_of(experiment))


@pytest.mark.parametrize(("layout", "rank"), [("dp_replicate=1", 0), ("pp_size=2", 1)])
def test_dpo_does_not_wait_for_a_reference_in_memory(layout, rank, tmp_path):
    settings = [*settings_of("dpo"), "objective.cache_reference=false", f"distributed.{layout}"]
    assert_steady(later_updates(tmp_path, settings, ranks=2, rank=rank))


@pytest.mark.parametrize(
    ("settings", "rank"),
    [
        ("objective.divergence=jsd objective.label_weight=1 distributed.tp_size=2", 0),
        ("objective.divergence=reverse_kl objective.records=text distributed.pp_size=2", 1),
    ],
)
def test_a_student_does_not_wait_for_its_teacher(settings, rank, tmp_path):
    settings = [*settings_of("distill"), *settings.split()]
    assert_steady(later_updates(tmp_path, settings, ranks=2, rank=rank))


def test_a_student_waits_for_its_samples_at_most_once_in_8_tokens(tmp_path):
    on_policy = ["objective.on_policy=1", "objective.rollout.max_new_tokens=16"]
    seen = later_updates(tmp_path, [*settings_of("distill"), *on_policy], ranks=2, updates=2)
    assert seen.compilations == 0
    assert 0 < seen.host_syncs <= 2 * 16 / 8, seen.sync_sites


def test_a_separate_sampling_job_is_not_submitted(tmp_path):
    settings = [*settings_of("ppo"), "objective.rollout.gpus=1"]
    seen = later_updates(tmp_path, settings, updates=1)
    assert_steady(seen, waits=SCORING_PASSES["ppo"])
    assert not list((tmp_path / "run").rglob("*rollouts*"))


def compilations_by_update(folder, records, settings):
    """Each record is an update of its own."""
    torch.compiler.reset()
    in_order = ["data.batch_size=1", "data.global_batch_size=1", "data.shuffle=false"]
    own = ["data.seq_len=512", "data.tokenizer={name:bytes,path:null}", source(folder, records)]
    config = load_config([*IN_BF16, f"dump_dir={folder}/run", *settings, *in_order, *own])
    counts = []
    with emulated_run(config, rank=0, ranks=1) as update:
        for _ in records:
            with watch() as seen:
                update()
            counts.append(seen.compilations)
    return counts


def test_compiled_blocks_take_a_new_length_that_comes_late(tmp_path):
    lengths = [20, 20, 20, 300, 1, 64]
    records = [{"prompt": "Say:", "completion": "a" * length} for length in lengths]
    settings = [*settings_of("sft"), "data.packing=false", "distributed.compile=true"]
    first, *later = compilations_by_update(tmp_path, records, settings)
    assert first and not any(later)


def test_a_mask_is_not_compiled_again_for_a_pair_shorter_than_its_blocks(tmp_path):
    lengths = [100, 180, 2, 125, 61]  # of each side. One of the rows fills two blocks exactly.
    records = [{"prompt": "Say:", "chosen": "a" * n, "rejected": "b" * n} for n in lengths]
    counts = compilations_by_update(tmp_path, records, settings_of("simpo"))
    assert counts[0] and not any(counts[WARMUP_UPDATES:])


def test_the_plan_emulates_split_experts_without_files_and_leaves_none(tmp_path):
    folders = {name: tmp_path / name for name in ("work", "temporary", "hub")}
    for folder in folders.values():
        folder.mkdir()
    experts = "model.moe={n_experts:8,top_k:2,expert_dim:64}"
    arguments = ["+experiment=sft", SHALLOW, experts, "distributed.ep_size=4", "world_size=4"]
    arguments += ["data.packing=false", "data.seq_len=256", "emulate=true", "json=true"]
    env = {"TMPDIR": str(folders["temporary"]), "HF_HOME": str(folders["hub"])}
    plan = run_app("plan", *arguments, cwd=folders["work"], env=env | {"HF_HUB_OFFLINE": "1"})

    figures = json.loads(plan.stdout)
    counts = figures["emulated"]
    assert figures["memory_gib"] * 2**30 == pytest.approx(counts["peak_bytes"], rel=0.1)
    assert (counts["compilations"], counts["host_syncs"]) == (0, 2)  # one wait in each layer
    assert min(counts["matmul_flops"], counts["other_bytes"], counts["launches"]) > 0
    assert counts["collective_bytes"] == sum(counts["bytes_by_collective"].values()) > 0
    assert not any(os.listdir(folder) for folder in folders.values())
