"""transformers 4.57 and llama.cpp give our tokens and logits, unless the export has warned.

They need environments of their own, and the hub: see "Other readers" in docs/models.md.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import bytelatent as bl
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.pretrained.export import export
from bytelatent.pretrained.hf.reader_limits import unfollowed_settings
from bytelatent.pretrained.hf.tokenizer_export import export_tokenizer
from bytelatent.pretrained.locate import locate
from tests.pretrained.families import CASES, random_model, rope
from tests.pretrained.small_tokenizers import sentencepiece_model

PYTHON, LLAMA_CPP = map(os.environ.get, ("BYTELATENT_TRANSFORMERS_4", "BYTELATENT_LLAMA_CPP"))
pytestmark = pytest.mark.skipif(
    not (PYTHON and LLAMA_CPP), reason="needs BYTELATENT_TRANSFORMERS_4 and BYTELATENT_LLAMA_CPP"
)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "In 1024 days the café's wheel turns 365 times, and a river runs past the old mill by night"
LENGTHS = {"max_position_embeddings": 256}
YARN = {"factor": 16.0, "original_max_position_embeddings": 16}
NO_WINDOW = {"sliding_window": None}
ALL_ROUTED = {"mlp_only_layers": [], "decoder_sparse_step": 1}
LONG_ROPE = CASES["phi3"][1]["rope_parameters"]

# The changes that bring each of `CASES` to its family's published settings.
USUAL = {
    "llama": {},
    "llama3": {},
    "llama linear": {"hidden_act": "silu"},
    "mistral": NO_WINDOW,
    "qwen2": NO_WINDOW | rope("yarn", **YARN),
    "qwen3": {},
    "gemma2": rope(rope_theta=10_000.0) | {"query_pre_attn_scalar": 10},
    "phi3": NO_WINDOW,
    "gpt2": {"activation_function": "gelu_new", "n_inner": None, "n_positions": 256},
    "bloom": {},
    "mixtral": NO_WINDOW,
    "qwen2_moe": ALL_ROUTED,
    "qwen3_moe": ALL_ROUTED,
    "deepseek_v3": rope("yarn", mscale=1.0, mscale_all_dim=1.0, **YARN) | {"rms_norm_eps": 1e-6},
    "minimax_m2": {},
}
WINDOW = {"sliding_window": 5, "use_sliding_window": True}
DEPARTURES = [
    ("llama", {"hidden_act": "relu"}),
    ("llama", rope("yarn", **YARN)),
    ("llama", rope("yarn", beta_fast=2.0, beta_slow=0.1, **YARN)),
    ("llama", rope("yarn", attention_factor=2.0, **YARN)),
    ("llama", {"head_dim": 6, "rope_parameters": LONG_ROPE | {"partial_rotary_factor": 1.0}}),
    ("mistral", {"sliding_window": 5}),
    ("qwen2", WINDOW),
    ("qwen2", WINDOW | {"sliding_window": 256}),
    ("qwen3", WINDOW | {"max_window_layers": 1}),
    ("qwen3", {"attention_bias": True}),
    ("gemma2", rope()),
    ("gemma2", {"query_pre_attn_scalar": 3}),
    ("gemma2", {"attn_logit_softcapping": None}),
    ("gemma2", {"final_logit_softcapping": None}),
    ("gemma2", {"tie_word_embeddings": False}),
    ("gemma2", {"attention_bias": True}),
    ("gemma2", {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}),
    ("gemma2", rope("linear", factor=3.0, rope_theta=10_000.0)),
    ("phi3", {"sliding_window": 5}),
    ("phi3", {"rope_parameters": LONG_ROPE | {"attention_factor": 2.0}}),
    ("phi3", rope() | {"head_dim": 12}),
    ("phi3", rope() | {"tie_word_embeddings": True}),
    ("gpt2", {"n_inner": 53}),
    ("gpt2", {"tie_word_embeddings": False}),
    ("bloom", {"tie_word_embeddings": False}),
    ("mixtral", {"tie_word_embeddings": True}),
    ("qwen2_moe", WINDOW | {"max_window_layers": 3}),
    ("qwen2_moe", {"mlp_only_layers": [1]}),
    ("qwen2_moe", {"norm_topk_prob": True}),
    ("qwen2_moe", {"tie_word_embeddings": True}),
    ("qwen2_moe", {"qkv_bias": False}),
    ("qwen3_moe", {"norm_topk_prob": False}),
    ("qwen3_moe", {"decoder_sparse_step": 2}),
    ("qwen3_moe", {"attention_bias": True}),
    ("qwen3_moe", WINDOW),
    ("deepseek_v3", {"rope_interleave": False}),
    ("deepseek_v3", {"q_lora_rank": None}),
    ("deepseek_v3", {"rms_norm_eps": 0.3}),
    ("deepseek_v3", {"attention_bias": True}),
    ("deepseek_v3", {"tie_word_embeddings": True}),
    ("deepseek_v3", rope()),
    ("minimax_m2", {"tie_word_embeddings": True}),
]


class Refused(Exception):
    """The reader failed on an export."""


@pytest.fixture(scope="module")
def other_python():
    script = Path(__file__).with_name("in_other_readers.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([PYTHON, script], **pipes) as process:

        def call(*arguments):
            print(json.dumps(arguments, default=str), file=process.stdin, flush=True)
            if failure := json.loads(process.stdout.readline()):
                raise Refused(failure)

        yield call


def in_transformers_4(other_python, folder):
    other_python("run_model", folder, TEXT, result := folder.with_suffix(".pt"))
    return torch.load(result)


def in_llama_cpp(other_python, folder):
    """The tokens, and the logits of the last."""
    programs, model = Path(LLAMA_CPP), folder.with_name("model.gguf")
    other_python("convert", programs / "convert_hf_to_gguf.py", folder, model)
    options = "--threads 1 --flash-attn off -ctk f32 -ctv f32 --ctx-size 256 --save-logits"
    command = [programs / "llama-debug", "-m", model, "-p", TEXT, *options.split()]
    ran = subprocess.run(
        [*command, "--logits-output-dir", model.parent], capture_output=True, cwd=model.parent
    )
    if ran.returncode:
        raise Refused(ran.stderr[-600:].decode(errors="replace"))
    tokens = np.fromfile(model.with_name("llamacpp-model-tokens.bin"), np.int32)
    logits = np.fromfile(model.with_name("llamacpp-model.bin"), np.float32)
    return torch.tensor(tokens)[None], torch.tensor(logits)[None, None]


# llama.cpp looks GELU up in a table of half-precision numbers.
READERS = {"transformers 4.57": (in_transformers_4, 1e-4), "llama.cpp": (in_llama_cpp, 2e-3)}


def assert_read_as_ours(reader, other_python, folder, original):
    read, tolerance = READERS[reader]
    tokens, logits = read(other_python, folder)
    stored = locate(original)
    expected_tokens = stored.tokenizer.encode_document(TEXT, stored.add_bos, add_eos=False)
    assert tokens.tolist() == [expected_tokens]
    expected = bl.load(original).logits([expected_tokens])[:, -logits.shape[1] :]
    gap = ((logits - expected).abs().max() / expected.abs().max()).item()
    print(f"{reader}: the logits differ by {gap:.1e} of the largest")
    assert gap < tolerance


@pytest.fixture(
    scope="module",
    params=[*((case, {}) for case in USUAL), *DEPARTURES],
    ids="{0[0]} {0[1]}".format,
)
def family(request, tmp_path_factory):
    """A tiny model in `in`, and its export in `out`."""
    (case, changes), folder = request.param, tmp_path_factory.mktemp("family")
    (original := folder / "in").mkdir()
    if case in ("llama", "mistral", "gemma2", "phi3", "mixtral"):
        pieces = sentencepiece_model(300, add_dummy_prefix=case != "gemma2")
        (original / "tokenizer.model").write_bytes(pieces)
        tokenizer = load_tokenizer("sentencepiece", original)
    else:  # llama.cpp takes only the byte-level tokenizers that it knows.
        tokenizer = load_tokenizer("hf", SMOLLM)
    export_tokenizer(tokenizer, add_bos=False, folder=original)
    sizes = {"vocab_size": tokenizer.vocab_size} | ({} if case in ("gpt2", "bloom") else LENGTHS)
    random_model(case, **(sizes | USUAL[case] | changes)).save_pretrained(original)
    export(locate(original), folder / "out", "fp32", 1e9, check=False)
    return folder


@pytest.mark.parametrize("reader", READERS)
def test_an_export_is_read_rightly_exactly_when_it_gives_no_warning(reader, family, other_python):
    settings = json.loads((family / "out/config.json").read_text())
    if (reader, settings["model_type"]) == ("transformers 4.57", "minimax_m2"):
        pytest.skip("transformers 4.57 lacks this family")
    if reader in unfollowed_settings(locate(family / "out").model, settings):
        with pytest.raises((Refused, AssertionError)):
            assert_read_as_ours(reader, other_python, family / "out", family / "in")
    else:
        assert_read_as_ours(reader, other_python, family / "out", family / "in")


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", [SMOLLM, "distilbert/distilgpt2"])
def test_a_published_model_is_read_rightly(name, reader, other_python, tmp_path):
    export(locate(name), tmp_path / "out", "fp32", 2e8, check=False)
    assert_read_as_ours(reader, other_python, tmp_path / "out", name)
