import subprocess
import sys

import pytest

import bytelatent as bl
from bytelatent.convert.conversion import convert

LINGUA = """
name: größe
steps: 1_000
model: {dim: 256, head_dim: 32, vocab_size: -1}
optim: {lr: 1e-3}
data:
  sources: {web.v1: 3}
  batch_size: 4
  tokenizer: {name: sp, path: tok.model}
"""
ENTROPY_MODEL = """
max_steps: 500
train_entropy_model: true
model: null
entropy_model: {dim: 96, n_heads: 3, sliding_window: 64, attn_bias_type: local_block_causal}
data:
  sources: {web: 1}
  preprocess_dir: ???
  patcher_args: {patching_mode: byte}
  tokenizer_args: {name: blt}
"""


def test_absent_keys_get_linguas_defaults(converted):
    config = converted(LINGUA + "grad_acc_steps: 2")
    assert (config.distributed.fsdp_type, config.eval.enabled) == ("no_shard", False)
    assert (config.model.n_heads, config.model.vocab_size, config.data.batch_size) == (8, None, 8)
    assert config.data.tokenizer.name == "sentencepiece"


@pytest.mark.parametrize(
    ("app", "model", "preset"),
    [
        (
            "",
            "{dim: 2048, n_layers: 50, n_heads: 32, conv_size: 4, dt_bias: false, state_dim: 128}",
            "mamba_1b",
        ),
        ("minGRU", "{dim: 2048, n_layers: 50, n_heads: 32, conv_size: 4}", "min_gru_1b"),
        ("minLSTM", "{dim: 1920, n_layers: 50, n_heads: 30, conv_size: 4}", "min_lstm_1b"),
        ("hawk", "{dim: 2048, n_layers: 25, n_heads: 22, conv_size: 4}", "hawk_1b"),
    ],
)
def test_linguas_recurrent_recipes_give_our_presets(converted, app, model, preset):
    kind = f"model_type: {app}" if app else ""
    config = converted(f"{kind}\nmodel: {model}\ndata: {{sources: {{web: 1}}}}")
    assert config.model.architecture() == bl.load_config([f"model={preset}"]).model.architecture()


def test_linguas_future_heads_count_the_next_token_too(converted):
    config = converted("model: {n_future_head: 3}\ndata: {sources: {web: 1}, n_views: 4}")
    assert (config.model.mtp.depth, config.model.mtp.kind) == (2, "parallel")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (LINGUA + "distributed: {tp_sise: 2}", "Did you mean distributed.tp_size"),
        (LINGUA.replace("lr: 1e-3", "scheduler: step"), "There is no step here"),
        (LINGUA + "dump_dir: ???", "leaves it open"),
        (LINGUA + "entropy_model: {dim: 8}", "BLT's trainer"),
        (LINGUA.replace("dim: 256", "dimensions: [64, 128]"), "It describes an AU-Net"),
        (LINGUA.replace("dim: 256", "loss_reduction: sum"), "a mean over the tokens"),
        ("model: {patching_mode: space, encoder_hash_byte_group_size: [4]}", "has one hash here"),
        (ENTROPY_MODEL.replace("mode: byte", "mode: space"), "counts bytes here"),
        ("a: [", "not valid YAML"),
        ("", "neither Lingua"),
    ],
)
def test_what_would_change_the_run_is_refused(converted, out, recipe, message):
    with pytest.raises(bl.UserError, match=message):
        converted(recipe)
    assert not out.exists()


@pytest.mark.parametrize("name", ["${oc.env:HOME}", "a \\${b", "1e3", "no", "x: #y"])
def test_text_stays_text(converted, name):
    assert converted(LINGUA.replace("größe", f"'{name}'")).name == name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_are_read(converted, encoding):
    assert converted(LINGUA.replace("\n", "\r\n").encode(encoding)) == converted(LINGUA)


def test_overrides_go_into_the_file(converted):
    config = converted(LINGUA, "data.sources={a:1}", "data.sources.b.txt=2", "launcher=slurm")
    assert (config.data.sources, config.launcher.name) == ({"a": 1, "b.txt": 2}, "slurm")


def test_a_file_is_not_replaced_unasked(out):
    out.write_text("mine")
    with pytest.raises(bl.UserError, match="overwrite=true"):
        convert("recipe.yaml", [f"out={out}"])
    assert out.read_text() == "mine"


def test_the_command_lists_each_key_and_exits_with_2_without_torch(tmp_path, out):
    (tmp_path / "r.yaml").write_text(LINGUA + "gc_collect_freq: 5\nmystery: 1")
    command = [sys.executable, "-X", "importtime", "-m", "apps.convert", tmp_path / "r.yaml"]
    result = subprocess.run([*command, f"out={out}"], capture_output=True, text=True)
    assert result.returncode == 2 and not out.exists()
    assert " torch\n" not in result.stderr and "Traceback" not in result.stderr
    mapped, rest = result.stdout.split("Without effect")
    idle, unsupported = rest.split("Unsupported")
    assert "optim.lr=0.001" in mapped and "gc_collect_freq" in idle and "mystery" in unsupported


def test_linguas_schedules_keep_their_shapes(converted):
    settings = "scheduler: wsd, cycle_length: 0.5, decay_fraction: 0.2, exp_factor: 1"
    optim = converted(LINGUA.replace("lr: 1e-3", settings)).optim
    assert (optim.scheduler, optim.cycle_length, optim.decay_fraction) == ("lingua_wsd", 0.5, 0.2)
    assert (
        converted(LINGUA.replace("lr: 1e-3", "scheduler: inv_sqrt, exp_factor: 1")).optim.exp_factor
        == 1
    )
    assert converted(LINGUA.replace("lr: 1e-3", "cosine_theta: 2")).optim.cosine_theta == 2


def test_keys_that_lingua_does_not_follow_change_nothing(converted):
    usual = converted(LINGUA + "eval: {validation: {max_steps: 3}}")
    recipe = LINGUA.replace("dim: 256", "dim: 256, max_seqlen: 16") + "dump_dir: ''\n"
    assert converted(recipe + "eval: {validation: {max_steps: 3}, dataset_dir: evals}") == usual


def test_blts_entropy_model_is_a_llama_on_bytes_within_documents(converted):
    config = converted(ENTROPY_MODEL)
    assert (config.model.dim, config.model.sliding_window, config.model.blt) == (96, 64, None)
    assert (config.data.tokenizer.name, config.data.doc_masking) == ("bytes", True)
    assert (config.steps, config.stop.every_steps) == (1000, 500)
