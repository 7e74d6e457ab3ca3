import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import bytelatent as bl
from bytelatent.core.shards import fill
from bytelatent.models.building import parameter_shapes
from bytelatent.models.decoder import Decoder
from bytelatent.models.initial_values import initial_values
from bytelatent.pretrained.hf.families import FAMILIES
from bytelatent.pretrained.hf.settings import write_settings
from bytelatent.pretrained.hf.weights import stacks
from tests.helpers import as_witness, logits_of, random_decoder

TOKENS = torch.randint(260, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 731.0, "norm_eps": 0.02},
        {"weight_tying": True, "n_kv_heads": 4},
        {"sliding_window": 5, "head_dim": 12, "n_kv_heads": 1},
        {
            "norm_offset": True,
            "post_norms": True,
            "embedding_multiplier": "sqrt_dim",
            "attention_softcap": 2.0,
            "logit_softcap": 3.0,
        },
    ],
)
def test_logits_and_gradients_match_transformers(settings):
    ours = random_decoder(**settings)
    theirs = as_witness(ours)
    expected = theirs(TOKENS, labels=TOKENS)
    torch.testing.assert_close(logits_of(ours, TOKENS), expected.logits, rtol=0, atol=1e-4)

    def mean_loss(head, hidden):
        targets = TOKENS[:, 1:].flatten()
        weights = torch.full(targets.shape, 1 / len(targets))
        return head.cross_entropy(hidden[:, :-1].flatten(0, 1), targets, weights)

    ours(TOKENS, torch.arange(24).expand(2, -1), mean_loss).backward()
    expected.loss.backward()
    gradients = {name: parameter.grad for name, parameter in ours.named_parameters()}
    for stack in stacks(FAMILIES[theirs.config.model_type], ours.config):
        torch.testing.assert_close(stack.join(gradients), theirs.get_parameter(stack.name).grad)


def test_packed_documents_compute_what_they_do_alone():
    model = random_decoder(sliding_window=6)
    segments = (torch.arange(24) >= 10).long().expand(2, -1)
    positions = torch.cat([torch.arange(10), torch.arange(14)]).expand(2, -1)
    alone = torch.cat([logits_of(model, TOKENS[:, :10]), logits_of(model, TOKENS[:, 10:])], 1)
    torch.testing.assert_close(logits_of(model, TOKENS, positions, segment_ids=segments), alone)


@pytest.mark.parametrize(
    ("preset", "size"),
    [
        ("smollm2_135m", 134_515_008),
        ("llama3_1b", 1_235_814_400),
        ("mistral_7b", 7_241_732_096),
        ("qwen2_500m", 494_032_768),
        ("qwen3_600m", 596_049_920),
        ("gemma2_2b", 2_614_341_888),
        ("phi3_mini", 3_821_079_552),
        ("gpt2", 124_439_808),
        ("bloom_560m", 559_214_592),
    ],
)
def test_presets_have_their_published_sizes_and_their_own_family(preset, size):
    config = bl.load_config([f"model={preset}"]).model
    assert sum(shape.numel() for shape in parameter_shapes(config).values()) == size
    assert write_settings(config)["model_type"] == config.family


def test_large_lm_has_linguas_size():
    config = bl.load_config(["+experiment=large_lm", "model.vocab_size=128256"]).model
    assert sum(shape.numel() for shape in parameter_shapes(config).values()) == 1_809_946_624


def test_parameter_names_are_pinned():
    block = ["attention_norm", *(f"attention.{name}" for name in ("query", "key", "value", "out"))]
    block += ["feed_forward_norm", *(f"feed_forward.{name}" for name in ("gate", "up", "down"))]
    names = ["embedding", *(f"layers.0.{name}" for name in block), "norm", "output"]
    assert list(random_decoder(n_layers=1).state_dict()) == [f"{name}.weight" for name in names]


def test_initial_values_depend_on_seed_name_and_place_alone():
    model, deeper = random_decoder(vocab_size=20_000), random_decoder(vocab_size=20_000, n_layers=3)
    for each in (model, deeper):
        for parameter in each.parameters():
            parameter.data.fill_(torch.nan)
        fill(each.state_dict(), initial_values(each, seed=42))
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, deeper.get_parameter(name))
    weight, region = model.embedding.weight, (slice(8000, 17000), slice(3, 9))
    assert torch.equal(initial_values(model, 42)("embedding.weight", region), weight[region])
    assert not torch.equal(initial_values(model, 43)("embedding.weight", region), weight[region])
    assert len(weight.unique(dim=0)) == len(weight)
    assert weight[0, :2].tolist() == pytest.approx([0.205256, -0.3466728], abs=1e-6)


def test_initial_values_follow_linguas_distribution():
    model = random_decoder(dim=256, ffn_dim=1024)
    fill(model.state_dict(), initial_values(model, seed=0))
    block = model.blocks[0]
    for weight, std in [(model.output.weight, 1 / 16), (block.feed_forward.down.weight, 1 / 32)]:
        assert weight.std().item() == pytest.approx(0.9866 * std, rel=0.01)  # less its tails
        assert 2.9 * std < weight.abs().max() <= 3.0001 * std
    assert block.attention_norm.weight.eq(1).all()


def test_flops_match_torchs_counter():
    with torch.device("meta"):  # where attention is plain matmuls, which the counter sees
        model = Decoder(random_decoder(head_dim=20).config)
        tokens = torch.zeros(1, 64, dtype=torch.long)
        with FlopCounterMode(display=False) as counter:
            logits_of(model, tokens).sum().backward()
    counts = {str(op): n for op, n in counter.get_flop_counts()["Global"].items()}
    causal = counts.pop("aten.mm") + sum(counts.values()) / 2
    assert model.flops_per_token(64) * 64 == causal
