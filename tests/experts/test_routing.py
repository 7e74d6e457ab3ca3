"""The mixture and its balancing, against plain calculations."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import bytelatent as bl
from bytelatent.core.randomness import uniform
from bytelatent.models.caches.cache import KVCache
from bytelatent.models.moe.routing import TokenInfo
from bytelatent.models.ops import grouped
from tests.helpers import column, debug_config, fit, logits_of, random_decoder
from tests.posttrain.runs import first_step, tiny

MOE = {"n_experts": 6, "top_k": 2, "expert_dim": 12}
X = torch.randn(2, 20, 32, generator=torch.Generator().manual_seed(1))
TRAFFIC = TokenInfo(torch.arange(20) < torch.tensor([[20], [13]]), torch.arange(40).view(2, 20))


def mixture(routing=(), **moe):
    return random_decoder(moe=MOE | moe, routing=dict(routing)).blocks[0].feed_forward


def token_by_token(layer, x, capacity_factor):
    experts, rows = layer.experts, []
    for row, is_real in zip(x, TRAFFIC.is_real, strict=True):
        room = [math.ceil(capacity_factor * is_real.sum().item() * 2 / 6)] * 6
        for token, counts in zip(row, is_real, strict=True):
            scores, chosen = (layer.router.weight @ token).softmax(0).topk(2)
            rows.append(torch.zeros(32))
            for share, n in zip(scores / scores.sum(), chosen, strict=True):
                room[n] -= int(counts)
                if counts and room[n] >= 0:
                    hidden = F.silu(experts.gate.weight[n] @ token) * (experts.up.weight[n] @ token)
                    rows[-1] = rows[-1] + share * experts.down.weight[n] @ hidden
    return torch.stack(rows).view(x.shape)


@pytest.mark.parametrize("width", [12, 13])  # with torch's kernel, and without
@pytest.mark.parametrize("capacity", [None, 0.9])
def test_outputs_and_gradients_are_those_of_one_token_at_a_time(width, capacity):
    layer, x = mixture({"capacity_factor": capacity}, expert_dim=width), X.clone().requires_grad_()
    (actual, load), expected = layer(x, TRAFFIC), token_by_token(layer, x, capacity or 99)
    torch.testing.assert_close(actual, expected)
    ours, theirs = (
        torch.autograd.grad((y * X).sum(), [x, *layer.parameters()]) for y in (actual, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert load.choices.sum(1).tolist() == [40, 26]
    assert (load.dropped > 0) == bool(capacity)


@pytest.mark.parametrize("noise", [{"input_jitter": 0.5}, {"logit_noise": 1.0}])
def test_noise_follows_the_serials_and_only_in_training(noise):
    noisy, plain = mixture(noise).router, mixture().router
    first = noisy(X, TRAFFIC).experts
    assert torch.equal(first[1:], noisy(X[1:], TokenInfo(*(each[1:] for each in TRAFFIC))).experts)
    assert not torch.equal(first, noisy(X, TRAFFIC._replace(serials=TRAFFIC.serials + 2**40))[0])
    assert not torch.equal(first, plain(X, TRAFFIC).experts)
    assert torch.equal(noisy(X, None).experts, plain(X, None).experts)


def test_keyed_noise_is_uniform_and_uncorrelated():
    numbers = uniform(torch.arange(20_000), 8)
    assert 0 < numbers.min() < numbers.max() < 1
    assert numbers.histc(10, 0, 1).sub(16_000).abs().max() < 500
    neighbours = torch.cat([numbers[1:], numbers[:-1]], 1)
    assert (neighbours.T.corrcoef() - torch.eye(16)).abs().max() < 0.03


def test_forced_balance_is_even_and_a_frozen_router_stays(tmp_path):
    settings = ["model.moe.n_experts=8", "model.routing={force_balance:true,frozen:true}"]
    row, gradients, _ = first_step(debug_config(tmp_path, "eval=none", *settings))
    assert row["experts/max_load"] == row["experts/min_load"] == 1
    assert gradients and not any("router" in name for name in gradients)


def minimax(folder, settings=""):
    return tiny("minimax_m2_hellaswag", folder, f"model.n_layers=1 optim.warmup=0 {settings}")


def test_the_losses_and_the_bias_follow_their_formulas(tmp_path):
    losses = "model.routing.balance_loss=0.3 model.routing.z_loss=0.02"
    row, with_losses, trainer = first_step(minimax(tmp_path / "a", losses))
    _, without, _ = first_step(minimax(tmp_path / "b"))

    with bl.Trainer(minimax(tmp_path / "c")) as fresh:
        router, inputs = fresh.model.blocks[0].feed_forward.router, []
        router.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0].detach()))
        for batch in fresh._loop.source.next_update():
            for tokens, length in zip(batch.tokens, batch.lengths, strict=True):
                logits_of(fresh.model, tokens[None, :length])
    balance, size, counts = 0, 0, 0
    for x in inputs:
        scores = (logits := x @ router.weight.T).sigmoid()
        chosen = scores.topk(2).indices.flatten().bincount(minlength=8)
        shares = (scores / scores.sum(1, keepdim=True)).mean(0)
        balance += (8 * chosen / chosen.sum() * shares).sum() / len(inputs)
        size += logits.logsumexp(1).square().mean() / len(inputs)
        counts += chosen
    assert row["experts/balance_loss"] == pytest.approx(balance.item(), rel=1e-5)
    assert row["experts/z_loss"] == pytest.approx(size.item(), rel=1e-5)
    assert row["experts/max_load"] == pytest.approx((8 * counts.max() / counts.sum()).item())
    [expected] = torch.autograd.grad(0.3 * balance + 0.02 * size, router.weight)
    name = "layers.0.feed_forward.router.weight"
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(with_losses[name] - without[name], expected, rtol=0, atol=1e-6)
    [bias] = trainer.model.buffers()
    torch.testing.assert_close(bias, 1e-3 * (counts.float().mean() - counts).sign())


def test_the_device_and_communication_losses_follow_their_formulas(tmp_path):
    model = ["model.n_layers=1", "model.moe={top_k:3,n_groups:4,top_groups:2,group_score:best}"]
    losses = "model.routing={device_balance_loss:0.5,communication_loss:0.2}"
    row, with_losses, _ = first_step(debug_config(tmp_path / "a", "eval=none", *model, losses))
    _, without, _ = first_step(debug_config(tmp_path / "b", "eval=none", *model))

    with bl.Trainer(debug_config(tmp_path / "c", "eval=none", *model)) as fresh:
        router, inputs = fresh.model.blocks[0].feed_forward.router, []
        router.register_forward_pre_hook(lambda _, given: inputs.extend(given[0].detach()))
        for batch in fresh._loop.source.next_update():
            logits_of(fresh.model, batch.tokens, batch.positions, segment_ids=batch.segment_ids)
    device, communication = 0, 0
    for x in inputs:
        scores, choices, visits = (x @ router.weight.T).softmax(1), torch.zeros(8), torch.zeros(4)
        for token in scores.tolist():
            groups = sorted(range(4), key=lambda g: max(token[2 * g : 2 * g + 2]))[-2:]
            chosen = sorted((n for n in range(8) if n // 2 in groups), key=token.__getitem__)[-3:]
            choices[chosen] += 1
            visits[list({n // 2 for n in chosen})] += 1
        shares = scores.mean(0).view(4, 2).sum(1) / len(inputs)
        device += ((8 * choices / (3 * len(x))).view(4, 2).mean(1) * shares).sum()
        communication += (4 * visits / (2 * len(x)) * shares).sum()
    assert row["experts/device_balance_loss"] == pytest.approx(device.item(), rel=1e-5)
    assert row["experts/communication_loss"] == pytest.approx(communication.item(), rel=1e-5)
    [expected] = torch.autograd.grad(0.5 * device + 0.2 * communication, router.weight)
    name = "layers.0.feed_forward.router.weight"
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(with_losses[name] - without[name], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "change",
    ["data.pad_to_multiple=1", "data.batch_size=8", "distributed.recompute_layers=[0]"],
)
def test_padding_accumulation_and_recomputation_change_no_gradient_or_count(change, tmp_path):
    settings = "model.routing={balance_loss:0.3,z_loss:0.1,capacity_factor:1.2,logit_noise:0.5}"
    row, gradients, _ = first_step(minimax(tmp_path / "a", settings))
    their_row, theirs, _ = first_step(minimax(tmp_path / "b", f"{settings} {change}"))
    torch.testing.assert_close(theirs, gradients, rtol=0, atol=1e-5)
    for name in (name for name in row if name.startswith("experts/")):
        assert their_row[name] == pytest.approx(row[name], rel=1e-5)
    assert row["experts/dropped"] > 0


def test_in_bf16_a_resume_is_exact_and_the_bias_stays_in_fp32(tmp_path):
    settings = "steps=4 distributed.model_dtype=bf16 model.routing.input_jitter=0.1"
    fit(minimax(tmp_path / "unbroken", settings))
    for _ in range(2):
        fit(minimax(tmp_path / "resumed", f"{settings} stop.every_steps=2"))
    assert column(tmp_path / "resumed") == column(tmp_path / "unbroken")
    [bias] = bl.load(tmp_path / "resumed", dtype="bf16")._decoder.buffers()
    assert bias.dtype == torch.float32 and bias.abs().max() == pytest.approx(4e-3)


def test_flops_count_the_chosen_experts_only():
    def count(x, weight, ends, out_shape):
        return 2 * x[0] * x[1] * (weight[1] if len(weight) == 3 else out_shape[2])

    model = random_decoder(moe=MOE | {"shared_dim": 20, "first_dense": 1})
    operations = [grouped.OPERATION, torch.ops.bytelatent.grouped_outer.default]
    formulas = {operation.overloadpacket: count for operation in operations}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        logits_of(model, torch.zeros(1, 64, dtype=torch.long)).sum().backward()
    counts = counter.get_flop_counts()["Global"]
    matmuls = sum(n for operation, n in counts.items() if "attention" not in str(operation))
    attention = 2 * 12 * 32 * 32
    assert (model.flops_per_token(64) - attention) * 64 == matmuls


def test_latent_attention_caches_only_its_latents():
    mla = {"kv_rank": 10, "query_rank": 12, "rope_dim": 4, "value_dim": 6}
    model, tokens = random_decoder(mla=mla, n_kv_heads=None), torch.arange(24).view(2, 12)
    cache = KVCache(torch.zeros(2, dtype=torch.long), 12)
    with torch.no_grad():
        pieces = tokens.split([8, 1, 1, 2], 1)
        cached = [logits_of(model, x, cache.advance(x.shape[1]), cache=cache) for x in pieces]
        torch.testing.assert_close(torch.cat(cached, 1), logits_of(model, tokens))
    assert [each.numel() for each in cache._stored.values()] == [2 * 12 * (10 + 4)] * 2
