"""The parts of fast_lm's model, against their formulas and against each other way to run them."""

import pytest
import torch
import torch.nn.functional as F

import bytelatent as bl
from tests.generation.models import SHORTCUTS, small_model
from tests.helpers import as_witness, debug_config, logits_of, random_decoder
from tests.parallel.layouts import assert_all_match_one_process

GAINLESS = {"norm_gains": False, "embedding_norm": True, "qk_norm": "head"}
SQUARED = {"activation": "relu2", "ffn_gated": False}
TOKENS = torch.randint(4, 260, (2, 12), generator=torch.Generator().manual_seed(0))


def plain_logits(weights, tokens):
    """One row, a token at a time, for two layers of 4 heads that share 2 KV heads of width 8."""

    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    def rotated(x):
        angles = torch.arange(len(x))[:, None, None] * 10_000 ** -(torch.arange(4) / 4)
        pairs = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(()), angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    own, first = norm(weights["embedding.weight"][tokens]), []
    for place, token in enumerate(tokens.tolist()):
        x, before = own[place], 0
        if place:
            gate = (weights["smear.gate"][0] @ x[:24]).sigmoid()
            x = x + weights["smear.strength"] * gate * own[place - 1]
            before = tokens[place - 1].item() + 1
        row = (before * 1_103_515_245 + token * 1_664_525_011) % (2**31 - 1) % 53
        first.append(x + weights["bigrams.weight"][row])
    x = first = torch.stack(first)

    for layer in range(2):
        w = {name.removeprefix(f"layers.{layer}."): each for name, each in weights.items()}
        x = w["scalars.stream"] * x + w["scalars.embeddings"] * first
        u = norm(x)
        q, k, v = (
            (u @ w[f"attention.{name}.weight"].T).unflatten(1, (-1, 8))
            for name in ("query", "key", "value")
        )
        gates = 3 * (u[:, :12] @ w["value_embedding.gate"].T).sigmoid()
        v = v + gates[..., None] * w["value_embedding.table"][tokens].view(-1, 2, 8)
        k, v = (each.repeat_interleave(2, dim=1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", rotated(norm(q)), rotated(norm(k))) / 8**0.5
        shares = (scores + torch.full(scores.shape, -torch.inf).triu(1)).softmax(-1)
        x = x + torch.einsum("hqk,khd->qhd", shares, v).flatten(1) @ w["attention.out.weight"].T
        hidden = F.relu(norm(x) @ w["feed_forward.up.weight"].T) ** 2
        x = x + hidden @ w["feed_forward.down.weight"].T
    return norm(x) @ weights["output.weight"].T


def test_logits_and_gradients_are_those_of_the_formulas():
    model = random_decoder(**SHORTCUTS, **GAINLESS, **SQUARED)
    weights = dict(model.named_parameters())
    results = []
    for logits in (logits_of(model, TOKENS)[0], plain_logits(weights, TOKENS[0])):
        loss = F.cross_entropy(logits, TOKENS[1])
        results.append((logits, torch.autograd.grad(loss, list(weights.values()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_gated_squared_relu_is_transformers():
    model = random_decoder(activation="relu2")
    expected = as_witness(model)(TOKENS).logits
    torch.testing.assert_close(logits_of(model, TOKENS), expected, rtol=1e-4, atol=1e-4)


def test_nothing_crosses_from_one_document_to_the_next():
    model, places = small_model("shortcuts"), torch.arange(12).repeat(2)[None]
    segments = torch.arange(24)[None] // 12
    packed = logits_of(model, TOKENS.view(1, 24), places, segment_ids=segments)
    torch.testing.assert_close(packed.view(2, 12, -1), logits_of(model, TOKENS), atol=1e-4, rtol=0)


def test_each_branch_goes_on_from_the_prefix():
    model, (prefix, first, second) = small_model("shortcuts"), TOKENS[0].split(4)
    places = torch.tensor([[*range(8), *range(4, 8)]])
    together = logits_of(model, TOKENS[:1], places, branch_ids=torch.arange(12)[None] // 4)
    apart = logits_of(model, torch.stack([torch.cat([prefix, each]) for each in (first, second)]))
    torch.testing.assert_close(together[0, 4:], apart[:, 4:].flatten(0, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("packed", [False, True])
def test_a_cache_gives_the_same_logits_in_a_ragged_batch_that_loses_a_row(packed):
    model = small_model("shortcuts")
    expected = logits_of(model, TOKENS[1:, 3:])
    cache = model.new_cache(padding=[0, 3], capacity=12)
    positions = cache.advance(8, packed)
    logits_of(model, cache.pack(TOKENS[:, :8]), positions, cache=cache)
    cache.keep([1])
    for place in range(8, 12):
        found = logits_of(model, TOKENS[1:, place : place + 1], cache.advance(1), cache=cache)
        torch.testing.assert_close(found[0, 0], expected[0, place - 3], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["latent attention and experts", "diffusion", "blt"])
def test_other_networks_can_do_without_gains(kind):
    model = small_model(kind, norm_gains=False, **SQUARED)
    assert not [name for name, _ in model.named_parameters() if "norm" in name]


@pytest.mark.parametrize("kind", ["diffusion", "blt", "borrowed keys"])
def test_a_network_that_cannot_have_the_shortcuts_refuses_them_by_name(kind):
    with pytest.raises(ValueError, match=r"model\.value_embedding_every needs model\.\w+=null"):
        small_model(kind, value_embedding_every=2)


def test_blocks_with_zero_outputs_start_as_the_identity(tmp_path):
    settings = "model={init_zero_outputs:true,init_embedding_std:0.5,init_head_std:0.002}"
    with bl.Trainer(debug_config(tmp_path, settings, "eval=none")) as trainer:
        model = trainer.model
        direct = model.output(model.norm(model.embedding(TOKENS)))
        torch.testing.assert_close(logits_of(model, TOKENS), direct)
        assert model.embedding.weight.std().item() == pytest.approx(0.5, rel=0.05)
        assert model.output.weight.std().item() == pytest.approx(0.002, rel=0.05)


def test_each_axis_gives_the_losses_and_gradients_of_one_process(tmp_path):
    layouts = ["", "tp_size=2", "cp_size=2", "pp_size=2 pp_schedule=zero_bubble_v"]
    layouts += ["pp_size=2 full_activation_checkpointing=true"]
    assert_all_match_one_process(2, [("shortcuts", layout) for layout in layouts], tmp_path)
