import pytest

import bytelatent as bl
from bytelatent.config.keys import all_keys, flatten
from bytelatent.convert import azureml, lingua
from bytelatent.convert.automodel import keys as automodel_keys
from bytelatent.convert.conversion import convert
from bytelatent.convert.megatron import fsdp2_keys
from bytelatent.convert.megatron.flags import TABLE
from bytelatent.convert.megatron.hybrids import _spread_evenly
from bytelatent.convert.tables import Status

GPT = """--num-layers 6 --hidden-size=96 --num-attention-heads 4 --seq-length 128 --lr 1e-3 \\
  --train-iters 200 --global-batch-size 8 --tokenizer-type PretrainedFromHF \\
  --tokenizer-name-or-path tok --data-path corpus/web"""
LLAMA = """--swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope \\
  --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 --bf16"""
MOE = f"{LLAMA} --num-experts 8"
MLA = """--multi-latent-attention --qk-layernorm --kv-lora-rank 32 --qk-head-dim 8 \\
  --qk-pos-emb-head-dim 8 --v-head-dim 8"""
MAMBA = f"{LLAMA} --spec models.spec.mamba_spec layer_spec --mamba-head-dim 6"
YARN = "--rope-scaling-type yarn --rope-scaling-original-max-position-embeddings 64"


@pytest.fixture
def script(converted):
    def run(flags="", *arguments, before="", launcher="python"):
        text = f"#!/bin/bash\n{before}\n{launcher} pretrain_gpt.py {GPT} \\\n {flags} | tee log\n"
        return flatten(converted(text, *arguments, name="train.sh"))

    return run


def test_absent_flags_get_megatrons_defaults(script):
    expected = {
        "seed": 1234,
        "model.positions": "learned",
        "model.norm": "layer",
        "model.activation": "gelu_tanh",
        "model.weight_tying": True,
        "model.qkv_bias": True,
        "model.residual_dropout": 0.1,
        "model.vocab_multiple_of": 128,
        "model.init_base_std": 0.02,
        "optim.scheduler": "linear",
        "optim.warmup": 0,
        "optim.lr_min_ratio": 0,
        "optim.beta2": 0.999,
        "optim.weight_decay": 0.01,
        "optim.decay_vectors": False,
        "distributed.model_dtype": "fp32",
    }
    assert expected.items() <= script().items()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            f"{LLAMA} --group-query-attention --num-query-groups 2 --add-qkv-bias --qk-layernorm",
            {"model.n_kv_heads": 2, "model.qkv_bias": True, "model.ffn_bias": False}
            | {"model.ffn_dim": 256, "model.qk_norm": "head"},
        ),
        ("--num-query-groups 2", {"model.n_kv_heads": None}),
        (
            "--gelu-tanh --post-norm --input-embeds-norm --interleave-sliding-window 32",
            {"model.ffn_gated": True, "model.window_pattern": "SF", "model.post_norms": True}
            | {"model.embedding_multiplier": "sqrt_dim"},
        ),
        ("--dim-model-base 24 --scale-emb 12", {"model.logit_multiplier": 0.25}),
        (
            f"{MOE} --moe-aux-loss-coeff 0.02 --moe-layer-freq 2",
            {"model.moe.normalize": True, "model.routing.balance_loss": 0.02}
            | {"model.moe.dense_layers": [1, 3, 5]},
        ),
        (
            f"{MOE} --moe-router-load-balancing-type softmax_topk --moe-intermediate-size 16 "
            "--n-shared-experts 4 --shared-expert-gate --moe-layer-freq '([0]*2+[1]*4)'",
            {"model.moe.normalize": False, "model.moe.shared_dim": 64, "model.moe.first_dense": 2},
        ),
        (
            f"{MOE} {MLA} {YARN} --rope-scaling-factor 40 --rope-scaling-mscale-all-dim 1 "
            "--moe-router-load-balancing-type noaux_tc --n-group 4 --topk-group 2 "
            "--moe-router-enable-expert-bias --noop-layers 4,5",
            {"model.n_layers": 4, "model.head_dim": 16, "model.attention_scale": 0.468463551768}
            | {"model.moe.scoring": "sigmoid", "model.routing.bias_rate": 1e-3},
        ),
        (
            f"{LLAMA} --stage dpo --is-pairwise-dataset --dpo-beta 0.2 --lora-r 4 "
            "--lora-target-modules linear_qkv linear_fc2",
            {"objective.beta": 0.2, "lora.targets": ["query", "key", "value", "down"]},
        ),
        (f"{LLAMA} --stage simpo --simpo-beta 0.1", {"objective.beta": 0.1}),
        (f"{LLAMA} --stage prm --reward-tokens 1 0", {"objective.reward_tokens": ("1", "0")}),
        (f"{LLAMA} --is-instruction-dataset --neat-pack", {"data.packing": True}),
        (
            f"{LLAMA} --stage ray_grpo --n-samples-per-prompt 4 --ppo-mini-batch-size 4",
            {"objective.kl_coef": 0.3, "objective.rollout.minibatches": 2, "steps": 400},
        ),
        (
            f"{LLAMA} --stage ray_grpo --n-samples-per-prompt 4 --ppo-epochs 3 "
            "--lr-decay-iters 100 --save-interval 10 --eval-interval 20 --exit-interval 30",
            {"steps": 600, "optim.decay_steps": 300, "stop.every_steps": 90}
            | {"checkpoint.dump.every": 30, "checkpoint.eval.every": 60},
        ),
        (f"{MOE} --moe-router-score-function sigmoid", {"model.moe.normalize": True}),
        (
            f"{MOE} --moe-router-load-balancing-type softmax_topk --moe-aux-loss-coeff 0.001 "
            "--norm-topk-prob --moe-router-topk-scaling-factor 2",
            {"model.routing.balance_loss": 0, "model.moe.normalize": True, "model.moe.scale": 2},
        ),
        (
            f"{MOE} --moe-router-load-balancing-type pai_megatron_aux_loss --norm-topk-prob "
            "--moe-router-num-groups 4 --moe-router-group-topk 1 --moe-aux-loss-coeff 0.01",
            {"model.moe.n_groups": 1, "model.moe.normalize": False}
            | {"model.routing.balance_loss": 0.01},
        ),
        (
            f"{MOE} --moe-router-pre-softmax --norm-topk-prob --moe-router-topk-scaling-factor 2",
            {"model.moe.normalize": True, "model.moe.scale": 1},
        ),
        (
            f"{MOE} --moe-router-load-balancing-type none --moe-router-pre-softmax "
            "--norm-topk-prob --moe-router-topk-scaling-factor 2",
            {"model.moe.normalize": False, "model.moe.scale": 2},
        ),
        (
            "--reset-attention-mask --fix-sub-seq-length 32 --micro-batch-size 2",
            {"data.seq_len": 32, "data.batch_size": 8, "data.global_batch_size": 32}
            | {"data.doc_masking": False, "steps": 200},
        ),
        ("--fix-sub-seq-length 32 --profile pt", {"data.seq_len": 128, "profiling.run": True}),
        ("--handler-name GeneralPretrainHandler", {"data.add_eos": False}),
        ("--handler-name GeneralPretrainHandler --append-eod", {"data.add_eos": True}),
        (
            f"{MOE} --moe-router-score-function sigmoid --moe-router-topk 1",
            {"model.moe.normalize": False},
        ),
        (f"{LLAMA} --no-position-embedding", {"model.positions": "rope"}),
        ("--no-position-embedding --squared-relu", {"model.positions": "none"}),
        (
            "--mtp-num-layers 2 --mtp-loss-scaling-factor 0.3",
            {"model.mtp.depth": 2, "model.mtp.loss_weight": 0.3},
        ),
        (
            f"{MOE} --moe-router-load-balancing-type group_limited_greedy --n-group 4 "
            "--topk-group 2 --moe-device-level-aux-loss-coeff 0.05 --moe-comm-aux-loss-coeff 0.02 "
            "--routed-scaling-factor 16",
            {"model.moe.group_score": "best", "model.routing.device_balance_loss": 0.05}
            | {"model.routing.communication_loss": 0.02, "model.moe.scale": 16},
        ),
        (
            f"{MAMBA} --hybrid-override-pattern 'M*-M*-'",
            {"model.mixers": ["mamba2", "attention", "none"]}
            | {"model.feed_forwards": [False, False, True]},
        ),
        (
            f"{LLAMA} --spec models.spec.qwen3_next_spec layer_spec --full-attention-interval 3 "
            "--linear-num-key-heads 2 --linear-num-value-heads 4 --linear-key-head-dim 8 "
            "--linear-value-head-dim 6 --partial-rotary-factor 0.5 --enable-hf2mg-convert",
            {"model.mixers": ["gated_deltanet", "gated_deltanet", "attention"]}
            | {"model.attention_gate": True, "model.rope_fraction": 0.5},
        ),
        ("--train-tokens 1025", {"steps": 2}),
        ("--lr-warmup-frac 0.1 --clip-grad 0", {"optim.warmup": 20, "optim.clip": None}),
        ("--lr-warmup-samples 80 --seed 1 --seed 2", {"optim.warmup": 10, "seed": 2}),
        ("--data-path 3 /d/a/x 1 /d/b.v2", {"data.sources": {"a/x": 3, "b.v2": 1}}),
        ("--lr-decay-iters 100", {"steps": 200, "optim.decay_steps": 100}),
        ("--tensorboard-dir $(date) --mtp-num-layers 0", {"steps": 200}),
    ],
)
def test_flags_become_our_keys(script, flags, expected):
    config = script(flags)
    for key, value in expected.items():
        assert config[key] == (pytest.approx(value) if isinstance(value, float) else value), key


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--no-cut-token", "--no-cut-token: No example is longer"),
        ("--swiglo", "--swiglo: It is unknown.*Did you mean swiglu"),
        (f"{MAMBA} --hybrid-override-pattern MM", "for each of 6 layers"),
        (f"{MAMBA} --mamba-d-ssm 8", "All of a Mamba layer's channels"),
        ("--optimizer sgd", "Only Adam"),
        ("--reset-attention-mask --fix-sub-seq-length 48", "if it divides --seq-length"),
        ("--position-embedding-type relative", "There is no relative here"),
        ("--spec models.spec.rwkv_spec layer_spec", "a family that we lack"),
        ("--hidden-size $(cat width)", r"--hidden-size: Only running.*model\.dim="),
        ("--use-flash-attn $MORE", "MORE.*which flags this holds"),
        ("--seed 1 $MORE", "MORE.*which flags this holds"),
        ("--min-lr 1,5", "--min-lr takes one number"),
        ("--swiglu 3", "--swiglu takes no value"),
        ("--hidden-dropout 0.0 s", "--hidden-dropout takes one number"),
        ("--hidden-size 90", r"does not divide model\.dim=90"),
        ("\n --swiglu", "A command starts with --swiglu"),
    ],
)
def test_what_would_change_the_run_is_refused(script, out, flags, message):
    with pytest.raises(bl.UserError, match=message):
        script(flags)
    assert not out.exists()


def test_the_user_can_supply_or_waive_what_is_refused(script):
    flags = "--hidden-size $(cat width) --seed $1 --weight-decay $WD --random-ltd"
    config = script(flags, "model.dim=64", "variables={1:5,WD:0.5}", "ignore=[random-ltd]")
    assert (config["model.dim"], config["seed"], config["optim.weight_decay"]) == (64, 5, 0.5)


def test_the_launcher_gives_the_size_of_the_job(script, capsys):
    config = script(before="N=2", launcher="torchrun --nnodes=$N --nproc_per_node $(nproc)")
    assert (config["launcher.name"], config["launcher.nodes"]) == ("slurm", 2)
    assert "Set launcher.gpus_per_node" in capsys.readouterr().out


def test_a_command_line_needs_no_file_and_its_weights_are_not_opened(out, capsys):
    convert(f"{GPT} --load /weights --finetune", [f"out={out}"])
    assert "init_from: /weights" in out.read_text()
    assert "Megatron's checkpoints are not read" in capsys.readouterr().out


def test_a_jobs_inputs_reach_its_command(converted):
    job = f"""
command: |
  python pretrain_gpt.py {" ".join(GPT.replace(chr(92), "").split())}
  --data-path ${{{{inputs.data}}}}/web --seed ${{{{inputs.seed}}}}
inputs: {{seed: 5, data: {{type: uri_folder, path: "azureml://datastores/d/paths/bin"}}}}
resources: {{instance_count: 2}}
"""
    config = converted(job)
    assert (config.seed, config.launcher.nodes, config.data.sources) == (5, 2, {"web": 1})
    assert config.launcher.inputs == {"data.root_dir": "azureml://datastores/d/paths/bin"}


@pytest.mark.parametrize(
    "table", [TABLE, lingua.TABLE, automodel_keys.TABLE, azureml.TABLE, fsdp2_keys.TABLE]
)
def test_tables_name_keys_that_exist(table):
    targets = {rule.text for rule in table.rules.values() if rule.status is Status.MAPPED}
    assert targets <= all_keys(bl.RunConfig).keys()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--lr-warmup-samples 80", {"steps": 175, "optim.warmup": 37}),
        ("--lr-warmup-fraction 0.2", {"optim.warmup": 66}),
        (f"--lr-decay-tokens {798 * 128}", {"optim.decay_steps": 150}),
        (
            "--lr-decay-style WSD --lr-wsd-decay-style linear --lr-wsd-decay-samples 280",
            {"optim.decay_fraction": 0.2},
        ),
    ],
)
def test_samples_are_counted_through_the_ramp_up(script, flags, expected):
    # The ramp takes 34 updates of 2 rows, 33 of 4 and 33 of 6.
    ramp = "--rampup-batch-size 2 2 400 --train-samples 1000"
    assert expected.items() <= script(f"{ramp} {flags}", "ignore=[train-iters]").items()


def test_a_script_may_prepare_its_data_before_it_trains(script):
    assert script(before="python preprocess_data.py --seq-length 64")["data.seq_len"] == 128


def test_a_scripts_arguments_reach_its_command(script):
    assert script('"$@"', "variables={1:--swiglu}")["model.ffn_gated"]


@pytest.mark.parametrize(
    ("flags", "rest", "note"),
    [
        ("--reset-position-ids", "--reset-attention-mask --eod-mask-loss", "recipe also had"),
        ("--load a --save b", "--finetune", "starts at step 0"),
    ],
)
def test_what_differs_from_megatron_gets_a_note(script, capsys, flags, rest, note):
    script(flags)
    assert note in capsys.readouterr().out
    script(f"{flags} {rest}")
    assert note not in capsys.readouterr().out


def test_masks_that_mindspeed_has_no_eod_token_for_get_a_note(script, capsys):
    flags = "--handler-name GeneralPretrainHandler --reset-attention-mask"
    assert script(flags)["data.doc_masking"]
    assert "its attention crosses documents" in capsys.readouterr().out
    script(f"{flags} --append-eod")
    assert "its attention crosses documents" not in capsys.readouterr().out


def test_only_what_the_recipe_has_can_be_ignored(script, out):
    with pytest.raises(bl.UserError, match=r"ignore= names swiglo.*Did you mean swiglu"):
        script("--swiglu", "ignore=[swiglo]")
    assert not out.exists()
    assert script("", "ignore=[nnodes]", launcher="torchrun --nnodes 2")["launcher.nodes"] == 1


def test_the_schedules_of_the_rate_and_the_weight_decay_carry_over(script):
    config = script(
        "--lr-decay-style inverse-square-root --lr-warmup-iters 10 "
        "--weight-decay-incr-style cosine --start-weight-decay 0.05 --end-weight-decay 0.2"
    )
    schedule = [config[f"optim.weight_decay_schedule.{key}"] for key in ("shape", "start", "end")]
    assert (config["optim.weight_decay"], schedule) == (0.2, ["cosine", 0.25, 1])
    assert config["optim.scheduler"] == "inv_sqrt"


def test_a_mamba_stack_has_mindspeeds_sizes_and_megatrons_order_of_layers(script):
    options = script(MAMBA)["model.part_options"]["mamba2"]
    assert (options["n_heads"], options["n_groups"], options["max_step"]) == (16, 8, 0.1)
    # That of NVIDIA's Mamba-2-Hybrid, in table 6 of https://arxiv.org/abs/2406.07887.
    published = "M-M-M--M-M*-M-M-M-M--M*-M-M-M-M-M*--M-M-M-M-M*-M--M-M-M-"
    assert _spread_evenly(56, 0.08, 0.5) == published
