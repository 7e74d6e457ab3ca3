"""Parts that no supported family has, each against a model without it that must be equal."""

import pytest
import torch

from bytelatent.core.shards import fill
from bytelatent.models.initial_values import initial_values
from tests.helpers import logits_of, random_decoder

TOKENS = torch.randint(260, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("settings", "scaled", "factor"),
    [
        ({"embedding_multiplier": 3.0}, ("embedding.weight",), 3.0),
        ({"depth_multiplier": 1.4}, ("out.weight", "down.weight"), 1.4 / 2**0.5),
        ({"logit_multiplier": 0.25}, ("output.weight", "logit_bias"), 0.25),
    ],
)
def test_a_multiplier_equals_scaled_weights(settings, scaled, factor):
    plain = random_decoder(logit_bias=True)
    for name, parameter in plain.named_parameters():
        parameter.data *= factor if name.endswith(scaled) else 1
    actual = logits_of(random_decoder(logit_bias=True, **settings), TOKENS)
    torch.testing.assert_close(actual, logits_of(plain, TOKENS))


def test_a_layer_that_shares_keys_attends_as_if_it_had_computed_the_previous_ones():
    sharing, plain = random_decoder(n_layers=4, kv_share_factor=2), random_decoder(n_layers=4)
    missing = plain.load_state_dict(sharing.state_dict(), strict=False).missing_keys
    assert missing == [f"layers.{i}.attention.{n}.weight" for i in (1, 3) for n in ("key", "value")]
    seen = {}
    for layer, block in plain.blocks.items():
        for name in ("key", "value"):
            block.attention.get_submodule(name).register_forward_hook(
                lambda _, __, out, place=(layer // 2, name): seen.setdefault(place, out)
            )
    torch.testing.assert_close(logits_of(sharing, TOKENS), logits_of(plain, TOKENS))


@pytest.mark.parametrize("kind", ["embedding", "attention", "residual"])
def test_dropout_acts_in_training_only(kind):
    model, expected = (
        random_decoder(**{f"{kind}_dropout": 0.3}),
        logits_of(random_decoder(), TOKENS),
    )
    assert torch.equal(logits_of(model, TOKENS), expected)
    assert not torch.allclose(logits_of(model.train(), TOKENS), expected, atol=0.01)


def test_a_norm_with_an_offset_starts_as_the_identity_and_branches_start_scaled_by_depth():
    model = random_decoder(dim=128, norm_offset=True, init_base_std=0.02, init_depth_scaled=True)
    fill(model.state_dict(), initial_values(model, seed=0))
    assert not model.norm.weight.any()
    attention = model.blocks[0].attention
    assert (attention.query.weight.std() / attention.out.weight.std()).item() == pytest.approx(
        2, rel=0.03
    )
