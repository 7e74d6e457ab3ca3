"""GRPO's variants against TRL, from the rewards to the gradients."""

from unittest.mock import patch

import datasets
import pytest
import torch
import transformers
import trl
from trl.rewards import get_soft_overlong_punishment

import bytelatent as bl
from bytelatent.pretrained.hf.families import FAMILIES
from bytelatent.pretrained.hf.weights import stacks
from tests.helpers import on_ranks, whole
from tests.posttrain.runs import tiny

PLUGIN = """
import bytelatent as bl

@bl.register_reward("oddness")
def oddness(prompt, completion, record):
    return None if sum(map(ord, completion)) % 7 == 0 else sum(map(ord, completion)) % 3

@bl.register_reward("size")
async def size(prompt, completion, record):
    return None if sum(map(ord, completion)) % 7 in (0, 1) else 10 * len(completion)

@bl.register_environment("echo")
class Echo(bl.Environment):
    stop = list("0123456789")

    def step(self, text):
        return "<" + text[-1] + ">" if text[-1:] in self.stop else None
"""
LIMIT, GROUP, TEMPERATURE = 8, 4, 1.3
CORRECTED = "objective.max_staleness=1 objective.importance_sampling="
BY_TOKEN = {"loss_type": "bnpo"}


def corrected(mode):
    theirs = {"vllm_importance_sampling_mode": mode}
    theirs |= {"vllm_importance_sampling_clip_max": 1.1, "vllm_importance_sampling_clip_min": 0.8}
    return f"{CORRECTED}{{mode:{mode},max:1.1,min:0.8}}", BY_TOKEN | theirs


# Name -> our settings, and TRL's.
METHODS = {
    "dapo": (
        "objective=dapo objective.resample_rounds=0 objective.reward.overlong_share=0.5 "
        "objective.mask_truncated=true objective.rollout.minibatches=2",
        {"epsilon_high": 0.28, "mask_truncated_completions": True},
    ),
    "dr_grpo": (
        "objective=dr_grpo objective.mask_truncated=true objective.kl_coef=0.2",
        {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
    ),
    "gspo": (
        "objective=gspo objective.kl_coef=0.2 objective.kl_bias_correction=true "
        "objective.share_prompts=true objective.environment.name=echo "
        "objective.rollout.max_new_tokens=14",
        {"loss_type": "grpo", "importance_sampling_level": "sequence"}
        | {"epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "cispo": (
        "objective=cispo objective.ratio_cap=1.05 objective.whiten_over=rollout",
        {"loss_type": "cispo", "epsilon_high": 1.05, "scale_rewards": "batch"},
    ),
    "each reward whitened": (
        "objective.average=sequence objective.whiten_each_reward=true "
        "objective.mask_truncated=true",
        {"loss_type": "grpo", "multi_objective_aggregation": "normalize_then_sum"}
        | {"mask_truncated_completions": True},
    ),
    "token_truncate": corrected("token_truncate"),
    "token_mask": corrected("token_mask"),
    "sequence_truncate": corrected("sequence_truncate"),
    "sequence_mask": corrected("sequence_mask"),
}


def config_of(method, base, folder):
    folder.mkdir(exist_ok=True)
    (folder / "plugin.py").write_text(PLUGIN)
    common = (
        f"init_from={base} plugins=[{folder}/plugin.py] objective.reward.functions=[oddness,size] "
        f"objective.reward.weights={{size:0.03}} objective.samples={GROUP} "
        "data.global_batch_size=4 "
        f"objective.rollout.max_new_tokens={LIMIT} objective.rollout.temperature={TEMPERATURE} "
        "objective.rollout.epochs=2 optim.warmup=0 optim.lr=2e-3 optim.clip=null"
    )
    return tiny("grpo", folder / method.replace(" ", "_"), f"{common} {METHODS[method][0]}")


def last_update(config):
    """The fourth, by which the policy differs from the old one, the sampler and the reference."""
    with bl.Trainer(config) as trainer:
        weights = []
        for _ in range(4):
            weights.append({name: whole(each) for name, each in trainer.model.state_dict().items()})
            row = trainer.step()
    gradients = {name: whole(each.grad) for name, each in trainer.model.named_parameters()}
    return row, gradients, weights, trainer._loop.source.samples, trainer.model.config


def in_their_names(tensors, shape):
    return {stack.name: stack.join(tensors) for stack in stacks(FAMILIES["llama"], shape)}


def their_trainer(config, settings, base, samples, folder):
    """Its rewards are those that the plugin gave, and TRL's own penalty for length."""
    objective = config.objective
    rewards = [
        lambda name=name, **_: [sample.rewards[name] for sample in samples]
        for name in ("oddness", "size")
    ]
    if objective.reward.overlong_share:
        rewards.append(get_soft_overlong_punishment(LIMIT, LIMIT // 2))
    arguments = trl.GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        per_device_train_batch_size=config.data.global_batch_size * GROUP,
        steps_per_generation=objective.rollout.minibatches,
        num_generations=GROUP,
        max_completion_length=objective.rollout.max_new_tokens,
        temperature=TEMPERATURE,
        reward_weights=[1.0, 0.03, 1.0][: len(rewards)],
        use_bias_correction_kl=objective.kl_bias_correction,
        **settings,
    )
    return trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32),
        reward_funcs=rewards,
        args=arguments,
        train_dataset=datasets.Dataset.from_list([{"prompt": "a"}] * 8),
        processing_class=transformers.AutoTokenizer.from_pretrained(
            base, pad_token="<|reserved_0|>"
        ),
    )


def their_batch(trainer, samples):
    """TRL scores our completions as if it had sampled them."""
    trainer.model.train()
    prompts, completions = [s.prompt for s in samples], [s.completion for s in samples]
    tool_masks = samples[0].is_sampled and [list(map(int, s.is_sampled)) for s in samples]
    sampled = (prompts, completions, tool_masks, [""] * len(samples), None, None, {}, None, [])
    with patch.object(trainer, "_generate", lambda prompts: sampled):
        return trainer._generate_and_score_completions([{"prompt": "a"} for _ in samples])


@pytest.mark.parametrize("method", METHODS)
def test_the_loss_and_its_gradient_are_trls(method, base, tmp_path):
    config = config_of(method, base, tmp_path)
    row, gradients, weights, samples, shape = last_update(config)
    theirs = their_trainer(config, METHODS[method][1], base, samples, tmp_path / "trl")
    model, objective = theirs.model, config.objective
    batch = their_batch(theirs, samples)
    count = len(samples) // objective.rollout.minibatches
    batch = {name: each[-count:] if each.dim() else each for name, each in batch.items()}

    @torch.no_grad()
    def log_probs_before(update):
        model.load_state_dict(in_their_names(weights[update], shape))
        ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
        mask = torch.cat([batch["prompt_mask"], torch.ones_like(batch["completion_mask"])], 1)
        length = batch["completion_ids"].shape[1]
        return theirs._get_per_token_logps_and_entropies(model, ids, mask, length)[0]

    # The first weights are the reference, and have also sampled a rollout that is stale.
    batch["ref_per_token_logps"] = batch["sampling_per_token_logps"] = log_probs_before(0)
    batch["old_per_token_logps"] = log_probs_before(4 - 2 * objective.rollout.minibatches)
    model.load_state_dict(in_their_names(weights[3], shape))
    theirs.beta, theirs.current_gradient_accumulation_steps = objective.kl_coef, 1
    theirs.use_vllm = bool(objective.max_staleness)
    loss = theirs._compute_loss(model, batch)
    loss.backward()

    assert row["clipped"] > 0
    assert 0 < row["ended"] < 1
    assert 0 < row["abstained/oddness"] < 1
    assert 0 < row.get("sampler_clipped", 0.5) < 1
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-2
    torch.testing.assert_close(in_their_names(gradients, shape), expected, rtol=0, atol=1e-5)


def last_updates(configs):
    return [last_update(config)[:2] for config in configs]


@pytest.mark.slow
def test_two_ranks_find_the_same_losses_and_gradients(base, tmp_path):
    alone = last_updates(config_of(method, base, tmp_path / "one") for method in METHODS)
    configs = [config_of(method, base, tmp_path / "two") for method in METHODS]
    for method, one, two in zip(METHODS, alone, on_ranks(2, last_updates, configs)[0], strict=True):
        assert two[0]["loss"] == pytest.approx(one[0]["loss"], abs=1e-5), method
        torch.testing.assert_close(two[1], one[1], rtol=0, atol=1e-5)


@pytest.mark.parametrize("model", ["", "model.sliding_window=8", "model.positions=learned"])
def test_sharing_prompts_changes_no_gradient_and_feeds_fewer_tokens(model, tmp_path):
    found = []
    for is_shared in (False, True):
        settings = f"{model} model.n_layers=2 data.global_batch_size=2 objective.samples=3"
        settings += f" objective.share_prompts={is_shared} objective.average=sequence"
        config = tiny("grpo", tmp_path / str(is_shared), settings)
        with bl.Trainer(config, reward=lambda _, text, __: sum(map(ord, text)) % 5) as trainer:
            tokens = trainer.step()["tokens"]
        found.append((tokens, [each.grad for each in trainer.model.parameters()]))
    assert found[1][0] < found[0][0]
    assert found[0][1][0].abs().max() > 1e-3
    torch.testing.assert_close(found[1][1], found[0][1], rtol=0, atol=1e-6)
