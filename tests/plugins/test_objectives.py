import math

import pytest
import torch
import torch.nn.functional as F

import bytelatent as bl
from bytelatent.config.compose import to_yaml
from tests.helpers import column, debug_config, fit, logits_of
from tests.plugins.files import EXAMPLES, plugin
from tests.posttrain.runs import first_step, tiny

FOCAL = [f"plugins=[{EXAMPLES / 'focal.py'}]", "objective.name=focal", "objective.options.gamma=0"]
PAIRS = """
@bl.register_objective("my_dpo")
class MyDpo(bl.Objective):
    def __init__(self, beta, tokenizer, model_config):
        assert tokenizer.vocab_size == model_config.vocab_size
        self.beta, self.weights = beta, {"preference": 1.0}

    def counts(self, batch):
        return {"preference": len(batch.tokens)}

    def sums(self, batch, head, hidden):
        log_probs = head.log_probs(hidden.flatten(0, 1), batch.targets.flatten())
        gains = (log_probs.view_as(batch.targets) - batch.extras["reference"]) * batch.loss_weights
        chosen, rejected = ((gains * (batch.branch_ids == side)).sum(1) for side in (1, 2))
        return {"preference": -F.logsigmoid(self.beta * (chosen - rejected)).sum()}
"""


def test_an_own_objective_takes_over_the_examples_of_the_one_that_it_replaces(tmp_path):
    fit(tiny("sft", tmp_path / "built_in", "steps=3"))
    config = tiny("sft", tmp_path / "own", "steps=3 eval.validation.max_steps=2", *FOCAL)
    run = bl.Trainer(config).fit()
    assert column(run.path) == pytest.approx(column(tmp_path / "built_in"), abs=1e-5)
    assert "focal" in set(run.evals["metric"])
    (tmp_path / "again.yaml").write_text(to_yaml(config))
    assert bl.load_config([f"+experiment={tmp_path / 'again.yaml'}"]) == config


def test_what_is_replaced_may_be_named_in_a_file(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("defaults: [debug, _self_]\nobjective: {name: sft, z_loss: 0.5}\n")
    assert bl.load_config([f"+experiment={file}", *FOCAL]).objective.reads == "demonstrations"
    file.write_text("defaults: [sft, _self_]\nobjective: {name: focal}\n")
    arguments = [f"+experiment={file}", "+scale=tiny", FOCAL[0]]
    assert bl.load_config(arguments).objective.reads == "demonstrations"
    file.write_text("defaults: [sft, _self_]\nobjective: {name: focal, z_loss: 0.5}\n")
    with pytest.raises(bl.UserError, match=r"objective\.z_loss"):
        bl.load_config(arguments)


def test_an_own_preference_loss_gets_the_pairs_and_the_reference(tmp_path):
    fit(tiny("dpo", tmp_path / "built_in", "steps=3 objective.beta=0.3"))
    settings = "steps=3 objective.name=my_dpo objective.options.beta=0.3"
    fit(tiny("dpo", tmp_path / "own", settings, plugin(tmp_path, PAIRS)))
    expected = column(tmp_path / "built_in")
    assert column(tmp_path / "own") == pytest.approx(expected, abs=1e-5)
    assert abs(expected[-1] - math.log(2)) > 1e-3


@pytest.mark.parametrize(
    ("experiment", "settings", "message"),
    [
        ("sft", "objective.name=focl", "Did you mean focal"),
        ("sft", "objective.options.gama=1", "objective.options does not fit.*gama"),
        ("dpo", "objective.beta=1", "objective.beta"),
        ("grpo", "", "would read prompts"),
    ],
)
def test_a_wrong_setting_is_named(experiment, settings, message, tmp_path):
    with pytest.raises(bl.UserError, match=message):
        bl.Trainer(tiny(experiment, tmp_path, "", *FOCAL, *settings.split()))


def test_the_z_loss_is_that_of_whole_logits(tmp_path):
    settings = ["objective.z_loss=0.1", "data.batch_size=8", "data.load_async=false"]
    config, batches = debug_config(tmp_path / "run", *settings), []
    with bl.Trainer(debug_config(tmp_path / "witness", *settings)) as witness:
        batches += witness._loop.source.next_update()
    [batch] = batches
    logits = logits_of(witness.model, batch.tokens, batch.positions, segment_ids=batch.segment_ids)
    logits, targets = batch.select(logits), batch.select(batch.targets)
    z_loss = logits.logsumexp(1).square().mean()
    (loss := F.cross_entropy(logits, targets) + 0.1 * z_loss).backward()

    row, gradients, _ = first_step(config)
    assert (row["loss"], row["z_loss"]) == pytest.approx((loss.item(), z_loss.item()), rel=1e-6)
    expected = {name: parameter.grad for name, parameter in witness.model.named_parameters()}
    torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-6)
