"""Losses and gradients against TRL, and where it lacks the method, against the formula."""

import math
from types import SimpleNamespace

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from trl.experimental.cpo import CPOTrainer

import bytelatent as bl
from bytelatent.commands.model_commands import export
from bytelatent.config.commands import ExportCommand
from bytelatent.posttrain.rollouts import Rollouts
from bytelatent.posttrain.sampling import Order
from bytelatent.pretrained.hf.families import FAMILIES
from bytelatent.pretrained.hf.weights import stacks
from tests.helpers import as_witness, fit
from tests.posttrain.runs import assert_same_gradients, first_step, source, tiny

PAIRS = [
    {"prompt": f"Is {n} {'very ' * n}big?", "chosen": " No" + "." * n, "rejected": " Not at all."}
    for n in range(8)
]


def load(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def their_trainer(kind, model, base, rows, folder, extra=(), **settings):
    arguments = getattr(trl, f"{kind}Config")(
        folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **settings
    )
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(
            base, pad_token="<|reserved_0|>"
        ),
        **dict(extra),
    )


def their_loss(trainer):
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss.item()


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """Another model of the same shape, so that a policy can differ from its reference."""
    folder = tmp_path_factory.mktemp("tuned")
    fit(tiny("sft", folder / "run", f"init_from={base} steps=6 optim.lr=3e-3"))
    export(ExportCommand(model_path=f"{folder}/run", out=f"{folder}/model", verify=False))
    return folder / "model"


@pytest.mark.parametrize("rows", ["data.packing=false", "data.global_batch_size=2"])
def test_sft_matches_trl_padded_and_packed(rows, base, tmp_path):
    records = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    settings = f"init_from={base} {source(tmp_path, records)} data.seq_len=192 {rows}"
    row, gradients, ours = first_step(tiny("sft", tmp_path / "run", settings))
    theirs = their_trainer("SFT", load(base), base, records, tmp_path)
    assert (row["examples"], row["loss"]) == pytest.approx((8, their_loss(theirs)), abs=1e-4)
    assert_same_gradients(gradients, ours.model.config, theirs.model)


@pytest.mark.parametrize(
    ("settings", "their_settings"),
    [
        ("objective.beta=0.3", {"beta": 0.3}),
        ("objective.loss=hinge objective.cache_reference=false", {"loss_type": "hinge"}),
        ("objective.loss=ipo objective.beta=2", {"loss_type": "ipo", "beta": 2.0}),
        (
            "objective.sft_weight=0.4 data.packing=true data.seq_len=512 data.global_batch_size=1",
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.4]},
        ),
    ],
)
def test_dpo_matches_trl(settings, their_settings, base, tuned, tmp_path):
    settings += f" init_from={tuned} objective.reference={base} {source(tmp_path, PAIRS)}"
    row, gradients, ours = first_step(tiny("dpo", tmp_path / "run", settings))
    reference = {"ref_model": load(base)}
    theirs = their_trainer("DPO", load(tuned), base, PAIRS, tmp_path, reference, **their_settings)
    assert row["loss"] == pytest.approx(their_loss(theirs), abs=1e-4)
    assert row["margin"] == pytest.approx(theirs._metrics["eval"]["rewards/margins"][0], abs=1e-4)
    assert_same_gradients(gradients, ours.model.config, theirs.model)


def log_probs_of_sides(model):
    """Sums and lengths, [pairs, 2] each, one plain sequence at a time."""
    sums, lengths = [], []
    for pair in PAIRS:
        for side in ("chosen", "rejected"):
            ids = torch.tensor([1, *(b + 4 for b in (pair["prompt"] + pair[side]).encode()), 2])
            nll = F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
            sums.append(-nll[-len(pair[side]) - 1 :].sum())
            lengths.append(len(pair[side]) + 1)
    return torch.stack(sums).view(-1, 2), torch.tensor(lengths).view(-1, 2)


@pytest.mark.parametrize("name", ["simpo", "dpo"])
def test_simpo_and_label_smoothing_match_trls_loss_function(name, base, tuned, tmp_path):
    settings = f"init_from={tuned} {source(tmp_path, PAIRS)} objective.label_smoothing=0.2"
    settings += f" objective.reference={base}" * (name == "dpo")
    row, gradients, ours = first_step(tiny(name, tmp_path / "run", settings))
    sums, lengths = log_probs_of_sides(theirs := load(tuned))
    options = {"loss_type": "simpo", "beta": 2.5, "simpo_gamma": 2.5 * 1.4}
    scores = sums / lengths
    if name == "dpo":
        options = {"loss_type": "sigmoid", "beta": 0.1}
        scores = sums - log_probs_of_sides(load(base))[0].detach()
    trainer = SimpleNamespace(
        **options, label_smoothing=0.2, alpha=0.0, accelerator=SimpleNamespace(device="cpu")
    )
    (loss := CPOTrainer.cpo_loss(trainer, *scores.T)[0].mean()).backward()
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_same_gradients(gradients, ours.model.config, theirs)


def test_an_outcome_reward_model_matches_trl_and_goes_both_ways(base, tmp_path):
    data = source(tmp_path, PAIRS)
    fit(tiny("orm", tmp_path / "first", f"init_from={base} {data} steps=4 optim.lr=1e-2"))
    export(ExportCommand(model_path=f"{tmp_path}/first", out=f"{tmp_path}/model"))
    row, gradients, ours = first_step(
        tiny("orm", tmp_path / "b", f"init_from={tmp_path}/model {data}")
    )
    model = load(tmp_path / "model", transformers.AutoModelForSequenceClassification)
    theirs = their_trainer("Reward", model, base, PAIRS, tmp_path)
    assert row["loss"] == pytest.approx(their_loss(theirs), abs=1e-4)
    assert row["loss"] < math.log(2) - 0.01
    assert_same_gradients(gradients, ours.model.config, model)
    prompts, chosen = zip(*((pair["prompt"], pair["chosen"]) for pair in PAIRS), strict=True)
    rewards = bl.load(tmp_path / "model").rewards(prompts, chosen)
    assert sum(rewards) / 8 == pytest.approx(row["chosen_reward"], abs=1e-5)


def test_a_process_reward_model_follows_the_formula(base, tmp_path):
    shepherd = {"input": "Q? one ки\ntwo ки", "label": "Q? one +\ntwo -"}
    settings = f"init_from={base} {source(tmp_path, [shepherd])} data.packing=false"
    row, gradients, ours = first_step(tiny("prm", tmp_path / "run", settings))
    ids = torch.tensor([[1, *(byte + 4 for byte in shepherd["input"].encode())]])
    logits = (theirs := load(base))(ids).logits[0, [len("Q? one ки".encode()), -1]]
    loss = F.cross_entropy(logits[:, [ord("+") + 4, ord("-") + 4]], torch.tensor([0, 1]))
    loss.backward()
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_same_gradients(gradients, ours.model.config, theirs)
    fit(tiny("prm", tmp_path / "sums", f"init_from={base} steps=30 optim.lr=1e-2"))
    right, wrong = bl.load(tmp_path / "sums").step_rewards(
        "What is 1 + 1?", ["1 + 1 = 2", "So it is unknown."]
    )
    assert right > 0.5 > wrong


def oddness(prompt, completion, record):
    return sum(map(ord, completion)) % 3


def second_pass_over_a_rollout(name, settings, base, tuned, folder):
    """By then the weights have moved, so ratios differ from 1 and some are clipped."""
    common = f"init_from={tuned} objective.reference={base} objective.rollout.epochs=2"
    common += " objective.rollout.temperature=1.3 objective.rollout.max_new_tokens=9 optim.warmup=0"
    common += " optim.lr=3e-3 optim.clip=null data.global_batch_size=4"
    with bl.Trainer(tiny(name, folder, f"{common} {settings}"), reward=oddness) as trainer:
        first = trainer.step()
        weights = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
        row = trainer.step()
    assert (first.get("ratio", 1), first.get("clipped", 0)) == pytest.approx((1, 0), abs=1e-6)
    gradients = {name: parameter.grad for name, parameter in trainer.model.named_parameters()}
    theirs, config = load(tuned), trainer.model.config.model_copy(update={"heads": "vocabulary"})
    theirs.load_state_dict({s.name: s.join(weights) for s in stacks(FAMILIES["llama"], config)})
    return row, gradients, config, theirs, trainer._loop.source.samples, weights


def per_token(model, sample):
    ids, count = torch.tensor(sample.prompt + sample.completion), len(sample.completion)
    output = model(ids[None, :-1], output_hidden_states=True)
    policy = torch.distributions.Categorical(logits=output.logits[0, -count:] / 1.3)
    return policy.log_prob(ids[-count:]), policy.entropy(), output.hidden_states[-1][0, -count:]


@pytest.mark.parametrize(("average", "loss_type"), [("token", "bnpo"), ("sequence", "grpo")])
def test_grpo_matches_trl(average, loss_type, base, tuned, tmp_path):
    settings = f"objective.samples=4 objective.kl_coef=0.2 objective.average={average}"
    row, gradients, config, model, samples, _ = second_pass_over_a_rollout(
        "grpo", settings, base, tuned, tmp_path / "run"
    )
    theirs = their_trainer(
        *("GRPO", model, base, [{"prompt": "a"}] * 8, tmp_path, {"reward_funcs": oddness}),
        loss_type=loss_type,
        temperature=1.3,
        use_bias_correction_kl=False,
    )
    theirs.beta, theirs.current_gradient_accumulation_steps = 0.2, 1

    def padded(rows, side="right"):
        rows = [torch.as_tensor(each).detach() for each in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

    rewards = torch.tensor([sample.reward for sample in samples]).view(4, 4)
    inputs = {
        "prompt_ids": padded([each.prompt for each in samples], "left"),
        "prompt_mask": padded([[1] * len(each.prompt) for each in samples], "left"),
        "completion_ids": padded([each.completion for each in samples]),
        "completion_mask": padded([[1] * len(each.completion) for each in samples]),
        "advantages": ((rewards.T - rewards.mean(1)) / (rewards.std(1) + 1e-4)).T.flatten(),
        "old_per_token_logps": padded([per_token(load(tuned), each)[0] for each in samples]),
        "ref_per_token_logps": padded([per_token(load(base), each)[0] for each in samples]),
    }
    (loss := theirs._compute_loss(model.train(), inputs)).backward()
    assert row["clipped"] > 0
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_same_gradients(gradients, config, model)


def test_ppo_follows_the_formulas(base, tuned, tmp_path):
    settings = "objective={samples:3,gamma:0.9,lam:0.8,entropy_coef:0.05,value_clip:0.01} "
    settings += "objective.reward.missing_eos_penalty=0.7"
    row, gradients, config, model, samples, weights = second_pass_over_a_rollout(
        "ppo", settings, base, tuned, tmp_path
    )
    critic, sampler, reference = weights["score.weight"].requires_grad_(), load(tuned), load(base)
    columns, tokenizer = [], transformers.AutoTokenizer.from_pretrained(base)
    for sample in samples:
        with torch.no_grad():
            old = per_token(sampler, sample)[0]
            rewards = -0.3 * (old - per_token(reference, sample)[0])
        rewards[-1] += sample.reward
        if sample.completion[-1] != tokenizer.eos_token_id:
            assert (sample.reward + 0.7) % 1 == pytest.approx(0, abs=1e-6)
        # The critic starts at zero, so each advantage is a discounted sum of rewards.
        returns = [rewards[t:] @ 0.72 ** torch.arange(len(rewards) - t) for t in range(len(old))]
        log_probs, entropies, states = per_token(model, sample)
        columns.append(
            [(log_probs - old).exp(), entropies, states @ critic[0], torch.stack(returns)]
        )
    ratios, entropies, values, returns = map(torch.cat, zip(*columns, strict=True))
    advantages = (returns - returns.mean()) / returns.std(correction=0)
    policy = torch.max(-advantages * ratios, -advantages * ratios.clamp(0.8, 1.2)).mean()
    value = (
        torch.max((values - returns) ** 2, (values.clamp(-0.01, 0.01) - returns) ** 2).mean() / 2
    )
    (loss := policy + 0.5 * value - 0.05 * entropies.mean()).backward()
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_same_gradients(gradients, config, model)
    torch.testing.assert_close(gradients["score.weight"], critic.grad, rtol=0, atol=1e-4)


def test_advantages_take_the_critics_values_into_account():
    from bytelatent.objectives.online_config import PpoConfig
    from bytelatent.posttrain.advantages import Sample, credit_by_critic

    sample = Sample(0, [1], [5, 6], 2.0, {"old": [-1.0, -1.0], "values": [0.5, 1.0]})
    credit_by_critic([sample], PpoConfig(gamma=0.5, lam=0.5, whiten=False))
    last = 2.0 - 1.0
    first = (0.5 * 1.0 - 0.5) + 0.25 * last
    assert sample.scores["advantages"] == [first, last]
    assert sample.scores["returns"] == [first + 0.5, last + 1.0]


def test_online_dpo_follows_the_formula_and_leaves_out_ties(base, tuned, tmp_path):
    row, gradients, config, model, samples, _ = second_pass_over_a_rollout(
        "online_dpo", "objective.beta=0.5 data.global_batch_size=8", base, tuned, tmp_path
    )
    reference, losses = load(base).requires_grad_(False), []
    for pair in zip(samples[::2], samples[1::2], strict=True):
        if pair[0].reward != pair[1].reward:
            worse, better = (
                (per_token(model, each)[0] - per_token(reference, each)[0]).sum()
                for each in sorted(pair, key=lambda each: each.reward)
            )
            losses.append(-F.logsigmoid(0.5 * (better - worse)))
    (loss := torch.stack(losses).mean()).backward()
    assert row["tied"] == 1 - len(losses) / 8 > 0
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_same_gradients(gradients, config, model)


def test_the_replica_samples_from_the_distribution_that_is_trained(base, tmp_path):
    settings = f"init_from={base} objective.rollout.temperature=1.3 optim.warmup=0 optim.lr=1e-2"
    with bl.Trainer(tiny("grpo", tmp_path, settings), reward=oddness) as trainer:
        trainer.step()
        rollouts: Rollouts = trainer._loop.source
        prompt = rollouts.samples[0].prompt + rollouts.samples[0].completion[:6]
        rollouts.sample.sampling.__dict__["max_new_tokens"] = 1
        orders = [Order(prompt, seed) for seed in range(2000)]
        drawn = [each.tokens[0] for each in rollouts.sample(orders)]
    logits = as_witness(trainer.model)(torch.tensor([prompt])).logits[0, -1].detach()
    shares = torch.tensor(drawn).bincount(minlength=260) / 2000
    torch.testing.assert_close(shares, (logits / 1.3).softmax(0), rtol=0, atol=0.03)
