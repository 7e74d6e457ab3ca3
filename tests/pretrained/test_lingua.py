import json

import pytest
import torch
import torch.nn.functional as F

import bytelatent as bl
from tests.helpers import column, debug_config, fit
from tests.pretrained.families import TOKENS
from tests.pretrained.test_refusals import Payload

MODEL = {"dim": 32, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "head_dim": None, "seed": 42}
MODEL |= {"multiple_of": 8, "norm_eps": 0.02, "rope_theta": 731.0, "vocab_size": 300}
SHAPES = {
    "tok_embeddings": (300, 32),
    "norm": (32,),
    "output": (300, 32),
    "layers.0.attention_norm": (32,),
    "layers.0.ffn_norm": (32,),
    **{f"layers.0.attention.w{n}": (32 if n in "qo" else 16, 32) for n in "qkvo"},
    **{f"layers.0.feed_forward.w{n}": (32, 88) if n == 2 else (88, 32) for n in (1, 2, 3)},
}


@pytest.fixture
def weights(tmp_path):
    torch.manual_seed(0)
    weights = {name: 0.3 * torch.randn(shape) + (len(shape) == 1) for name, shape in SHAPES.items()}
    folder = tmp_path / "0000000100/consolidated"
    folder.mkdir(parents=True)
    model = {f"{name}.weight": tensor for name, tensor in weights.items()}
    torch.save({"model": model, "optim": {"state": {}}}, folder / "consolidated.pth")
    params = {"model": MODEL, "data": {"tokenizer": {"name": "bytes", "path": None}}}
    (folder / "params.json").write_text(json.dumps(params))
    return weights


def linguas_logits(weights):
    """Written out from its description, with neighbouring dimensions as complex numbers."""

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 0.02).rsqrt() * weights[name]

    def rotated(x):
        angles = torch.arange(40.0)[:, None] * 731.0 ** -(torch.arange(0, 8, 2) / 8)
        pairs = torch.view_as_complex(x.unflatten(-1, (4, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones(()), angles)).flatten(-2)

    x = weights["tok_embeddings"][TOKENS]
    h = norm(x, "layers.0.attention_norm")
    q, k, v = (
        (h @ weights[f"layers.0.attention.w{n}"].T).unflatten(-1, (-1, 8)).transpose(1, 2)
        for n in "qkv"
    )
    mixed = F.scaled_dot_product_attention(
        rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
    )
    x = x + mixed.transpose(1, 2).flatten(2) @ weights["layers.0.attention.wo"].T
    h = norm(x, "layers.0.ffn_norm")
    w1, w2, w3 = (weights[f"layers.0.feed_forward.w{n}"].T for n in (1, 2, 3))
    return norm(x + (F.silu(h @ w1) * (h @ w3)) @ w2, "norm") @ weights["output"].T


@pytest.mark.parametrize("within", ["", "consolidated", "consolidated/consolidated.pth"])
def test_a_consolidated_checkpoint_computes_what_lingua_does(within, weights, tmp_path):
    model = bl.load(tmp_path / "0000000100" / within)
    torch.testing.assert_close(model.logits(TOKENS), linguas_logits(weights), rtol=0, atol=1e-4)
    assert model._model.encode_context("a") == [256, 97]


def test_a_run_starts_from_one(weights, tmp_path):
    fit(debug_config(tmp_path / "run", f"init_from={tmp_path}/0000000100", "steps=1", "eval=none"))
    assert column(tmp_path / "run", "lr") == [0]
    assert torch.allclose(
        bl.load(tmp_path / "run").logits(TOKENS), linguas_logits(weights), atol=1e-4
    )


def test_no_code_runs_from_one(weights, tmp_path):
    path = tmp_path / "0000000100/consolidated/consolidated.pth"
    torch.save({"model": Payload(tmp_path / "ran")}, path)
    with pytest.raises(bl.UserError, match="could run code"):
        bl.load(path)
    assert not (tmp_path / "ran").exists()


def test_tensors_that_the_settings_leave_out_are_refused(weights, tmp_path):
    params = tmp_path / "0000000100/consolidated/params.json"
    params.write_text(json.dumps({"model": MODEL | {"weight_tying": True}}))
    with pytest.raises(bl.UserError, match=r"no place for: output\.weight"):
        bl.load(params.parent)


def test_a_tied_head_as_lingua_saves_it_is_passed_over(weights, tmp_path):
    folder = tmp_path / "0000000100/consolidated"
    (folder / "params.json").write_text(json.dumps({"model": MODEL | {"weight_tying": True}}))
    state = {f"{name}.weight": tensor for name, tensor in weights.items() if name != "output"}
    head = weights["output"] = weights["tok_embeddings"]
    torch.save({"model": state | {"output.tied_module.weight": head}}, folder / "consolidated.pth")
    torch.testing.assert_close(
        bl.load(folder).logits(TOKENS), linguas_logits(weights), rtol=0, atol=1e-4
    )
    torch.save({"model": state | {"output.tied_module.weight": -head}}, folder / "consolidated.pth")
    with pytest.raises(bl.UserError, match=r"no place for: output\.tied_module"):
        bl.load(folder)
