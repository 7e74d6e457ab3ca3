"""MindSpeed's second trainer, whose recipe is a YAML file under the flags of a script."""

import json
import math

import pytest

import bytelatent as bl
from bytelatent.config.keys import flatten
from bytelatent.convert.conversion import Refusal

PRETRAINING = """
model: {model_name_or_path: weights/Qwen3-30B-A3B, tokenizer_name_or_path: None}
data: {cutoff_len: 512, max_samples: 10, data_manager_type: mg, dataset: {file_name: old.parquet}}
parallel: {fsdp_size: 4, recompute: true, fsdp_modules: [lm_head]}
training: {stage: pt, max_steps: 200, lr: 1e-04, save_steps: 0, disable_shuffling: 1}
"""


@pytest.fixture
def script(converted, tmp_path):
    def run(flags="", *arguments):
        (tmp_path / "run.yaml").write_text(PRETRAINING)
        text = f"torchrun --nproc_per_node 8 --nnodes 2 train_fsdp2.py run.yaml {flags}"
        return flatten(converted(text, *arguments, name="train.sh"))

    return run


def test_the_file_alone_gets_mindspeeds_defaults_and_takes_a_step(converted, out, tmp_path):
    expected = {
        "seed": 42,
        "data.global_batch_size": 4 * 8,
        "data.add_eos": False,
        "optim.warmup": 6,
        "optim.lr_min_ratio": 0.01,
        "optim.weight_decay": 0.01,
        "optim.decay_vectors": True,
        "model.routing.balance_loss": 0,
        "checkpoint.dump.every": None,
    }
    assert expected.items() <= flatten(converted(PRETRAINING)).items()
    config = bl.load_config([f"+experiment={out}", "+scale=tiny", f"dump_dir={tmp_path}/run"])
    assert math.isfinite(bl.Trainer(config).step()["loss"])


def test_a_scripts_flags_win_over_the_file(script, out):
    config = script(
        """--data.dataset '{"file_name": "web.parquet"}' --parallel.fsdp_size 16 \\
        --parallel.cp_size 2 --training.per_device_train_batch_size 1 --parallel.recompute False \\
        --training.gradient_accumulation_steps 3 --training.lr_scheduler_type linear"""
    )
    assert (config["data.sources"], config["data.global_batch_size"]) == ({"web.parquet": 1}, 24)
    assert (config["launcher.nodes"], config["distributed.ulysses_size"]) == (2, 2)
    assert not (config["optim.lr_min_ratio"] or config["distributed.full_activation_checkpointing"])
    assert "init_from: weights/Qwen3-30B-A3B" in out.read_text()


def test_tuning_finds_its_file_in_mindspeeds_list(script, tmp_path, capsys):
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": {"file_name": "chats.jsonl"}}))
    config = script(
        "--training.stage sft --data.data_manager_type lf --data.dataset mine --data.dataset_dir . "
        "--training.max_steps -1 --training.warmup_ratio 0"
    )
    assert (config["objective.name"], config["data.sources"]) == ("sft", {"chats.jsonl": 1})
    assert (config["epochs"], config["data.shuffle"]) == (3, False)
    assert "more than 10 records" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message", "is_lacking"),
    [
        ("--model.model_id mamba3 --model.mystery 1", "mamba3 is none of our families", True),
        ("--training.router_aux_loss_coef 0.01", "all layers together", True),
        ("--training.optimizer muon", "There is no muon here", False),
        ("--training.max_steps -1 --training.warmup_ratio 0", "no epochs here", False),
        ("--data.data_manager_type lf", "pt converts with the loader mg", False),
        ("--model.train_from_scratch", "Random weights need their sizes", False),
        ("--training.lr $RATE", "Only running the script", False),
    ],
)
def test_what_would_change_the_run_is_refused_for_one_reason(script, flags, message, is_lacking):
    with pytest.raises(Refusal, match=message) as refusal:
        script(flags)
    assert len(refusal.value.reasons) == 1 and bool(refusal.value.lacking) == is_lacking


def test_a_file_that_the_script_names_must_exist(converted):
    with pytest.raises(bl.UserError, match=r"names absent\.yaml, which is not in its folder"):
        converted("torchrun train_fsdp2.py absent.yaml", name="train.sh")
