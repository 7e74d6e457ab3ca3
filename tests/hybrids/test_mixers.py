import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers import RecurrentGemmaConfig
from transformers.models.recurrent_gemma.modeling_recurrent_gemma import RecurrentGemmaRglru

import bytelatent as bl
from bytelatent.core.shards import fill
from bytelatent.generation.padded import read_prompts
from bytelatent.models.config import ModelConfig
from bytelatent.models.head import VocabularyHead
from bytelatent.models.initial_values import initial_values
from bytelatent.models.mixers.linear_rnns import channel_scan
from bytelatent.models.ops.linear_scan import linear_scan
from tests.helpers import column, debug_config, fit, logits_of, random_decoder
from tests.hybrids import recurrences

MIXERS = ["gated_deltanet", "mamba2", "min_gru", "min_lstm", "hawk"]
WITH_OPTIONS = [
    *((name, {}) for name in MIXERS),
    ("gated_deltanet", {"n_key_heads": 2, "n_value_heads": 6, "key_dim": 5, "value_dim": 7}),
    ("mamba2", {"n_heads": 6, "head_dim": 5, "state_dim": 7, "n_groups": 2, "max_step": 0.8}),
    ("mamba2", {"n_groups": 2, "norm_by_group": False, "step_bias": False, "conv_size": None}),
    ("min_gru", {"conv_size": 4}),
    ("min_lstm", {"conv_size": 2}),
    ("hawk", {"n_heads": 4}),
]
# They begin on a chunk's first and last token, within a convolution's reach, and between.
LENGTHS = [1, 2, 61, 127, 30]
TOKENS = torch.randint(260, (1, sum(LENGTHS)), generator=torch.Generator().manual_seed(1))
SEGMENTS = torch.repeat_interleave(torch.tensor(LENGTHS))[None]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]


def decoder_with(name, options=None, **settings):
    """Its states last for many chunks, so a fault in passing them on shows."""
    settings = {"mixers": [name], "multiple_of": 8, "max_seqlen": 256} | settings
    model = random_decoder(part_options={name: options or {}}, **settings)
    for key, parameter in model.named_parameters():
        if key.endswith(("log_rate", "mixer.rate")):
            parameter.data -= 4
    return model


@pytest.mark.parametrize(("name", "options"), WITH_OPTIONS)
def test_a_packed_row_has_the_values_and_gradients_of_each_documents_recurrence(name, options):
    mixer = decoder_with(name, options).blocks[0].mixer
    x, incoming = torch.randn(2, sum(LENGTHS), 32, generator=torch.Generator().manual_seed(0))
    precise, precise_x = copy.deepcopy(mixer).double(), x.double().requires_grad_()
    recurrence = getattr(recurrences, name)
    expected = torch.cat([recurrence(precise, each) for each in precise_x.split(LENGTHS)])
    expected.backward(incoming.double())

    found = mixer(x.requires_grad_()[None], POSITIONS == 0, None)[0][0]
    found.backward(incoming)
    pairs = [(found, expected), (x.grad, precise_x.grad)]
    pairs += [
        (a.grad, b.grad) for a, b in zip(mixer.parameters(), precise.parameters(), strict=True)
    ]
    for ours, theirs in pairs:
        assert (ours - theirs).abs().max() < 2e-5 * theirs.abs().max()


@pytest.mark.parametrize("length", [1, 2, 3, 7, 8, 33])
def test_the_scan_and_its_gradient_at_any_length(length):
    a, b = torch.rand(length, 2, 1).double(), torch.randn(length, 2, 3).double()
    expected = [b[0]]
    for t in range(1, length):
        expected.append(a[t] * expected[-1] + b[t])
    torch.testing.assert_close(linear_scan(a, b), torch.stack(expected))
    assert torch.autograd.gradcheck(linear_scan, (a.requires_grad_(), b.requires_grad_()))


def test_hawks_recurrence_is_recurrent_gemmas():
    ours = decoder_with("hawk", {"width": 24, "conv_size": None}).blocks[0].mixer
    theirs = RecurrentGemmaRglru(RecurrentGemmaConfig(lru_width=24, num_attention_heads=1))
    values = {"recurrent_param": ours.rate, "input_gate_weight": ours.input_gate.weight.T[None]}
    values["recurrent_gate_weight"] = ours.recurrence_gate.weight.T[None]
    values |= dict.fromkeys(["input_gate_bias", "recurrent_gate_bias"], torch.zeros(1, 24))
    theirs.load_state_dict(values)
    x, starts = torch.randn(1, 50, 32), torch.zeros(1, 50, dtype=torch.bool)
    found, _ = channel_scan(*ours.coefficients(x, starts, None)[:2], starts)
    # Its positions begin at 1, since at 0 it leaves out the root.
    torch.testing.assert_close(found, theirs(ours.value(x), torch.arange(1, 51)[None]))


@pytest.mark.parametrize("name", MIXERS)
def test_a_change_to_one_document_moves_no_bit_of_another(name):
    model = decoder_with(name)
    before = logits_of(model, TOKENS, POSITIONS, segment_ids=SEGMENTS)
    for document in range(len(LENGTHS)):
        is_kept = document != SEGMENTS
        changed = TOKENS.where(is_kept, (TOKENS + 7) % 260)
        after = logits_of(model, changed, POSITIONS, segment_ids=SEGMENTS)
        assert torch.equal(after[is_kept], before[is_kept]) and not torch.equal(after, before)


@pytest.mark.parametrize(("name", "options"), WITH_OPTIONS)
@torch.no_grad()
def test_a_ragged_batch_decodes_as_each_text_does_uncached_in_a_state_of_one_size(name, options):
    model = decoder_with(name, options, mixers=[name, "attention"], attention_sinks=True)
    texts = [TOKENS[0, :70].tolist(), TOKENS[0, 70:71].tolist(), TOKENS[0, 100:103].tolist()]
    logits, cache = read_prompts(model, texts, 6)
    sizes = set()
    for step in range(6):
        expected = torch.stack([logits_of(model, torch.tensor([text]))[0, -1] for text in texts])
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
        if step == 3:
            cache.keep([0, 2])
            del texts[1]
        texts = [[*text, 5 + step + row] for row, text in enumerate(texts)]
        newest = torch.tensor([text[-1:] for text in texts])
        logits = model(newest, cache.advance(1), VocabularyHead.logits, cache=cache)[:, 0]
        leaves = [each for each in tree_leaves(cache.states) if each is not None]
        sizes.add(sum(each.untyped_storage().nbytes() for each in leaves) // len(texts))
    assert len(sizes) == 1


@pytest.mark.parametrize("name", MIXERS)
def test_bf16_stays_close_to_fp32_in_training_and_in_inference(name):
    model = decoder_with(name)
    fill(model.state_dict(), initial_values(model, seed=0))
    expected = logits_of(model, TOKENS)
    with torch.autocast("cpu", torch.bfloat16):
        in_training = logits_of(model, TOKENS)
    in_training.sum().backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())
    model = model.bfloat16().requires_grad_(False)
    _, cache = read_prompts(model, TOKENS[:, :-1].tolist(), 1)
    last = model(TOKENS[:, -1:], cache.advance(1), VocabularyHead.logits, cache=cache)
    for found, wanted in ((in_training, expected), (last, expected[:, -1:])):
        assert (found - wanted).norm() < 0.05 * wanted.norm()


ALL_FIVE = [f"model.mixers=[{','.join(MIXERS)},attention]", "model.n_layers=6", "model.dim=32"]
ALL_FIVE += ["model.multiple_of=8", "eval=none", "data.load_async=false", "data.doc_masking=true"]


def test_a_resume_is_exact_and_other_sizes_are_refused(tmp_path):
    settings = [*ALL_FIVE, "steps=4", "model.mtp.depth=1"]
    fit(debug_config(tmp_path / "whole", *settings))
    fit(debug_config(tmp_path / "run", *settings, "stop.every_steps=2"))
    with pytest.raises(bl.UserError, match=r"part_options.mamba2.state_dim"):
        fit(debug_config(tmp_path / "run", *settings, "model.part_options.mamba2.state_dim=8"))
    fit(debug_config(tmp_path / "run", *settings, "model.part_options.mamba2.state_dim=32"))
    for name in ("loss", "mtp/loss_1"):
        assert column(tmp_path / "run", name) == column(tmp_path / "whole", name)


def test_lora_adapts_every_mixer_and_merges(tmp_path):
    fit(debug_config(tmp_path / "base", *ALL_FIVE, "steps=1", "model.mtp.depth=1"))
    settings = [f"init_from={tmp_path}/base", "lora.rank=2", "steps=3", "eval=none"]
    trainer = bl.Trainer(debug_config(tmp_path / "run", *settings, "optim.lr=0.02"))
    trainer.fit()
    for layer in range(len(MIXERS)):
        mixer = trainer.model.blocks[layer].mixer
        assert all(each.adapter.b.any() for each in (mixer.value, mixer.gate, mixer.out))
    live, tokens = trainer.model.eval(), TOKENS[:, :64]
    merged = bl.load(tmp_path / "run").logits(tokens)
    torch.testing.assert_close(merged, logits_of(live, tokens), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.mixers=[mamba]", "Did you mean mamba2"),
        ("model.mixers=[mamba2] model.part_options.mamba2.state_dims=4", "Did you mean state_dim"),
        ("model.mixers=[mamba2] model.part_options.mamba2.n_groups=3", "must divide its 4 heads"),
        ("model.mixers=[hawk] model.part_options.hawk.width=0", "hawk.width: Input should be"),
        ("model.mixers=[hawk] model.sliding_window=8", "does nothing, since no layer attends"),
        ("model.mixers=[hawk] model.positions=alibi", "does nothing, since no layer attends"),
        ("model.mixers=[mamba2] model.part_options.mamba2.initial_rates=[16,1]", "smaller number"),
        ("model.mixers=[none] model.feed_forwards=[false]", "neither a mixer nor a feed-forward"),
        ("model.part_options.hawk.width=8", "no part of this model"),
        ("model.family=lama", "is none of llama"),
    ],
)
def test_a_wrong_setting_is_named(settings, message, tmp_path):
    with pytest.raises(bl.UserError, match=message):
        bl.Trainer(debug_config(tmp_path / "run", *settings.split()))


@pytest.mark.parametrize(
    "setting",
    [
        *({"n_heads": 2}, {"n_kv_heads": 1}, {"head_dim": 6}, {"qk_norm": "head"}),
        *({"value_norm": True}, {"values_from_keys": True}, {"attention_scale": 2}),
        *({"qkv_bias": True}, {"attention_out_bias": True}, {"rope_theta": 5}),
        *({"rope_fraction": 0.5}, {"rope_frequency_share": 0.5}),
        *({"rope_scaling": {"rope_type": "linear", "factor": 2}}, {"window_pattern": "SF"}),
        *({"ffn_dim": 8}, {"ffn_dim_multiplier": 2}, {"activation": "relu"}, {"ffn_gated": False}),
    ],
    ids=min,
)
def test_a_key_of_a_layer_that_the_model_lacks_changes_nothing_and_is_warned_of(setting):
    bare = {"mixers": ["mamba2"], "feed_forwards": [False], "n_heads": 8, "n_kv_heads": None}
    bare |= {"ffn_dim": None}
    plain, model = random_decoder(**bare), random_decoder(**bare | setting)
    tokens = torch.arange(12)[None]
    assert torch.equal(logits_of(model, tokens), logits_of(plain, tokens))
    [warning] = model.config.caveats()
    assert f"do nothing: {min(setting)}." in warning
    assert not [*plain.config.caveats(), *ModelConfig(sliding_window=4, **setting).caveats()]


def test_the_flops_are_those_of_the_matrices_and_of_the_recurrence():
    options = {"n_heads": 6, "head_dim": 5, "state_dim": 7}
    model = decoder_with("mamba2", options, feed_forwards=[False], n_layers=1)
    matrices = 32 * (2 * 30 + 2 * 7 + 6) + 30 * 32 + 4 * (30 + 2 * 7) + 32 * 260
    assert model.flops_per_token(64) == 6 * (matrices + 2 * 30 * 7) == model.flops_per_token(4096)
