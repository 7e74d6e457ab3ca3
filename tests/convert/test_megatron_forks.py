"""Scripts in the manner of each fork: its spellings, its defaults and its files."""

import math

import pytest
import torch
import transformers

import bytelatent as bl
from bytelatent.config.keys import flatten
from bytelatent.convert.conversion import Refusal
from bytelatent.models.building import parameter_shapes

SIZES = "--num-layers 6 --hidden-size 96 --num-attention-heads 4 --seq-length 128"
RUN = "--lr 1e-3 --train-iters 200 --global-batch-size 32 --data-path web --vocab-file v.json"
LLAMA = """--swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope \\
  --untie-embeddings-and-output-weights"""
MLA = "--multi-latent-attention --qk-layernorm --qk-head-dim 8 --qk-pos-emb-head-dim 8"
GPT_OSS = f"""{LLAMA.removeprefix("--swiglu")} --num-experts 4 --quick-geglu --window-size 31,0 \\
  --glu-linear-offset 1 --activation-func-clamp-value 7 --softmax-type learnable \\
  --window-attn-skip-freq 2"""
HYBRID = "--spec models.hybrid_layer_specs hybrid_stack_spec --disable-bias-linear"
LONGROPE = f"""{LLAMA} --rope-scaling-type longrope --max-position-embeddings 256 \\
  --rope-scaling-original-max-position-embeddings 64 --long-mscale 1.2 --short-mscale 1.1 \\
  --long-factor {",".join("2" * 12)} --short-factor {",".join("1" * 12)}"""


@pytest.fixture
def script(converted):
    def run(flags="", *arguments, before="", launcher="python", sizes=SIZES):
        text = f"{before}\n{launcher} pretrain_gpt.py {sizes} {RUN} {flags}\n"
        return flatten(converted(text, *arguments, name="train.sh"))

    return run


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--normalization rmsnorm --log-optimizer-states-to-tensorboard --use-flash-attn-triton",
            {"model.norm": "rms", "data.tokenizer.path": "openai-community/gpt2"},
        ),
        (
            "--deepspeed --num-experts 8 --moe-loss-coeff 0.01",
            {"model.moe.top_k": 1, "model.moe.every": 2, "model.moe.normalize": False}
            | {"model.routing.balance_loss": 0.01, "model.routing.capacity_factor": 1},
        ),
        ("--num-experts 1 --moe-expert-parallel-size 8", {"distributed.ep_size": 1}),
        (
            "--kd --kd-beta-ce 0.5 --kd-temp 2 --load-teacher big --num-layers-teacher 48",
            {"objective.label_weight": 0.5, "objective.teacher": "big"},
        ),
        # The tokens end the run, and the decay keeps the length of --train-iters.
        ("--train-tokens 409601", {"steps": 101, "optim.decay_steps": 200}),
        ("--lr-decay-iters 50 --lr-decay-tokens 409600", {"optim.decay_steps": 100}),
        (
            # 100 updates of 8 rows and 100 of 32 are 4,000 rows. Our ramp takes 792 in 50.
            "--step-batch-size-schedule '0:8 102.4K:32'",
            {"data.ramp_up.rows": 8, "data.ramp_up.steps": 50, "steps": 150},
        ),
        (
            f"{LLAMA} --decoupled-lr 4e-3 --fp8-format hybrid --fp8-amax-history-len 9 --bf16",
            {"distributed.float8": "tensorwise"},
        ),
        (
            f"{LLAMA} {MLA} --rotary-scaling-factor 40 --mscale-all-dim 1",
            {"model.rope_scaling.original_max_position_embeddings": 4096}
            | {"model.attention_scale": (1 + 0.1 * math.log(40)) ** 2 / 4},
        ),
        (
            f"{LLAMA} --rope-scaling-type yarn --max-position-embeddings 256 "
            "--rope-scaling-original-max-position-embeddings 64",
            {"model.rope_scaling.factor": 4},
        ),
        (LONGROPE, {"model.rope_scaling.attention_factor": 1.2}),
        (
            GPT_OSS,
            {"model.sliding_window": 32, "model.window_pattern": "SF"}
            | {"model.moe.swiglu_limit": 7, "model.attention_sinks": True},
        ),
        (f"{LLAMA} --qk-layernorm --spec m.minimax_spec s", {"model.qk_norm": "projection"}),
        ("--mock-data --tokenizer-type NullTokenizer", {"data.root_dir": "embedded://corpus"}),
    ],
)
def test_a_forks_flags_become_our_keys(script, flags, expected):
    config = script(flags)
    for key, value in expected.items():
        assert config[key] == (pytest.approx(value) if isinstance(value, float) else value), key


def test_bigsciences_ranges_give_the_mix_and_the_split(script):
    flags = "--train-weighted-split-paths 'T: 3 0:0.9 d/a, 1 0:0.9 d/b'"
    config = script(flags, "ignore=[data-path]")
    assert (config["data.sources"], list(config["data.split"])) == ({"a": 3, "b": 1}, [0.9, 0, 0.1])


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ("--num-experts 4 4 8", "a pyramid of experts"),
        ("--enable-dsa-indexer --index-topk 64", "DeepSeek's sparse attention"),
        ("--spec m.longcat_spec s", "the family longcat"),
    ],
)
def test_a_refusal_names_the_method_that_we_lack_and_nothing_else(script, flags, method):
    with pytest.raises(Refusal) as refusal:
        script(flags)
    assert (refusal.value.lacking, len(refusal.value.reasons)) == ([method], 1)


def test_paths_that_an_example_leaves_open_are_named_in_notes(script, capsys, out):
    before = "DATA=<Your path and prefix>_text\nRUN=$(whoami)/run\nROWS=$((64 / $(nproc)))"
    flags = "--data-path $DATA --save $RUN --load $RUN --micro-batch-size $ROWS $MOE_ARGS"
    assert script(flags, before=before)["data.sources"] == {"<Your_path_and_prefix>_text": 1}
    assert "init_from" not in out.read_text()
    printed = capsys.readouterr().out
    for note in ("Set data.sources", "data.batch_size has its default", "never sets $MOE_ARGS"):
        assert note in printed


@pytest.mark.parametrize(
    ("before", "flags"),
    [("", "--data-path $(cat blend)"), ("source /opt/absent.sh", "--bf16 $MOE_ARGS")],
)
def test_what_a_command_or_an_unread_file_would_give_is_refused(script, before, flags):
    with pytest.raises(Refusal, match="Only running the script"):
        script(flags, before=before)


def test_deepspeeds_file_is_read_as_the_script_would_fill_it_in(script, tmp_path, capsys):
    template = '{"gradient_clipping": CLIP, "curriculum_learning": {"enabled": CL, "min": 8}}'
    (tmp_path / "template.json").write_text(template)
    before = 'F=ds_$(date).json; sed "s/CLIP/0.5/" template.json | sed "s/CL/${CL:-false}/" > "$F"'
    assert script("--deepspeed_config $F", before=before)["optim.clip"] == 0.5
    with pytest.raises(Refusal, match="We do not have a curriculum of row lengths"):
        script("--deepspeed_config $F", "variables={CL:true}", before=before)
    assert not list(tmp_path.glob("ds_*"))
    script("--deepspeed_config absent.json")
    assert "absent.json was not found" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"train_batch_size": $((8 * 8))}', "The flags give 32"),
        ('{"scheduler": {"type": "OneCycle"}}', "Give the schedule"),
        ('{"sparse_attention": {"mode": "fixed"}}', "It is unknown"),
        ('{"bf16": ', "not valid JSON"),
        ("[]", "must hold a JSON object"),
    ],
)
def test_a_deepspeed_file_that_would_change_the_run_is_refused(script, text, message):
    with pytest.raises(bl.UserError, match=message):
        script("--deepspeed_config ds.json", before=f"cat <<END > ds.json\n{text}\nEND")


@pytest.mark.parametrize(
    ("launcher", "flags", "expected"),
    [
        ("deepspeed", "--tensor-model-parallel-size 4 --ds-sequence-parallel-size 4", (2, 8, 1)),
        ("msrun --worker_num 16 --local_worker_num 4", "", (4, 4, 1)),
        ("#SBATCH --nodes=2 --gres=gpu:4\nsrun python", "", (2, 4, 1)),
        (
            "torchrun --nproc_per_node 8",
            f"{LLAMA} --num-experts 8 --expert-model-parallel-size 8 "
            "--tensor-model-parallel-size 2",
            (1, 8, 4),
        ),
    ],
)
def test_the_job_fits_the_layout(script, capsys, launcher, flags, expected):
    config = script(flags, launcher=launcher)
    keys = ("launcher.nodes", "launcher.gpus_per_node", "distributed.ep_size")
    assert tuple(config[key] for key in keys) == expected
    assert "layout must change" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "family", "settings"),
    [
        (
            "--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --vocab-size 50257",
            "gpt2",
            {"n_layer": 24, "n_embd": 1024, "n_head": 16, "vocab_size": 50304},
        ),
        (
            "--num-layers 2 --hidden-size 1024 --num-attention-heads 16 --embed-layernorm "
            "--position-embedding-type alibi --pad-vocab-size-to 250880",
            "bloom",
            {"n_layer": 2, "hidden_size": 1024, "n_head": 16},
        ),
        (
            f"{LLAMA} --num-layers 2 --hidden-size 4096 --num-attention-heads 32 --num-experts 8 "
            "--num-key-value-heads 8 --ffn-hidden-size 14336 --vocab-size 32000",
            "mixtral",
            {"num_hidden_layers": 2},
        ),
    ],
)
def test_a_model_has_as_many_parameters_as_transformers_builds(converted, flags, family, settings):
    text = f"python pretrain_gpt.py {RUN} --seq-length 512 --max-position-embeddings 1024 {flags}"
    shapes = parameter_shapes(converted(text, name="train.sh").model)
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **settings)
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    assert sum(shape.numel() for shape in shapes.values()) == theirs.num_parameters()


def test_deepspeeds_experts_have_biases_and_their_router_has_none(converted):
    def count(flags):
        flags += " --vocab-size 256 --position-embedding-type rope --deepspeed"
        text = f"python pretrain_gpt.py {SIZES} {RUN} {flags}"
        model = converted(text, name="train.sh").model
        return sum(shape.numel() for shape in parameter_shapes(model).values())

    feed_forward, router = 2 * 96 * 384 + 384 + 96, 96 * 8
    assert count("--num-experts 8") - count("") == 3 * (7 * feed_forward + router)


@pytest.mark.parametrize(
    "flags",
    [
        "--deepspeed --num-experts 16 --rampup-batch-size 16 16 800 --decoupled-lr 2e-3",
        f"{HYBRID} --hybrid-layer-pattern 'M-M|*-M' --mamba-head-dim 6",
        f"{LONGROPE} --num-experts 4 --moe-layer-freq 2 --qk-layernorm --apply-wd-to-qk-layernorm",
    ],
)
def test_a_converted_script_takes_a_step_at_tiny_scale(script, out, tmp_path, flags):
    script(flags)
    config = bl.load_config([f"+experiment={out}", "+scale=tiny", f"dump_dir={tmp_path}/run"])
    assert math.isfinite(bl.Trainer(config).step()["loss"])
