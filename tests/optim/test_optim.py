import pytest
import torch
import transformers

import bytelatent as bl
from bytelatent.optim.config import OptimConfig
from bytelatent.optim.schedule import learning_rate
from scripts.bench.peer import llama_with_our_start, our_batches
from tests.helpers import as_witness, debug_config

WITNESSES = {
    "cosine": ("cosine_with_min_lr", {"min_lr_rate": 0.2}),
    "linear": ("polynomial", {"lr_end": 0.2 * 3e-4}),
    "constant": ("constant_with_warmup", {}),
    "wsd": (
        "warmup_stable_decay",
        {"num_decay_steps": 25, "decay_type": "linear", "min_lr_ratio": 0.2},
    ),
}


@pytest.mark.parametrize("name", WITNESSES)
def test_schedules_match_transformers(name):
    config = OptimConfig(scheduler=name, warmup=10, lr_min_ratio=0.2, decay_fraction=0.25)
    optimizer = torch.optim.SGD([torch.zeros(1)], config.lr)
    theirs = transformers.get_scheduler(WITNESSES[name][0], optimizer, 10, 100, WITNESSES[name][1])
    for done in range(10 if name == "wsd" else 0, 100):  # their wsd warms up from its floor
        expected = config.lr * theirs.lr_lambdas[0](done)
        assert learning_rate(config, done, 100) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["cosine", "linear", "wsd"])
def test_a_decay_may_end_before_the_run_does(name):
    whole = OptimConfig(scheduler=name, lr=1, warmup=10)
    early = whole.model_copy(update={"decay_steps": 100})
    expected = [learning_rate(whole, done, 100) for done in range(100)] + [0.1] * 50
    assert [learning_rate(early, done, 150) for done in range(150)] == pytest.approx(expected)


def test_a_warm_up_may_last_the_whole_run_or_longer():
    assert learning_rate(OptimConfig(lr=1, warmup=10), 9, 10) == 0.9
    assert learning_rate(OptimConfig(lr=1, warmup=20), 9, 10) == 0.45


def test_training_matches_a_plain_loop_over_transformers(tmp_path):
    """The trainer accumulates four microbatches; the witness takes one batch. Clipping binds."""
    settings = ["data.doc_masking=false", "optim.clip=0.3", "optim.beta1=0.8", "optim.beta2=0.9"]
    config = debug_config(tmp_path, *settings, "optim.epsilon=1e-4", "optim.weight_decay=0.5")
    witness, batches = llama_with_our_start(config, torch.device("cpu")), our_batches(config, 6)
    optimizer = torch.optim.AdamW(witness.parameters(), 0, (0.8, 0.9), 1e-4, 0.5)
    with bl.Trainer(config) as trainer:
        for step in range(6):
            row, update = trainer.step(), batches[4 * step : 4 * step + 4]
            tokens, targets = (
                torch.cat([b.tokens for b in update]),
                torch.cat([b.targets for b in update]),
            )
            optimizer.zero_grad()
            loss = witness(tokens, labels=tokens, shift_labels=targets).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(witness.parameters(), 0.3)
            optimizer.param_groups[0]["lr"] = learning_rate(config.optim, step, config.steps)
            optimizer.step()
            assert norm > 0.3
            assert (row["loss"], row["grad_norm"]) == pytest.approx(
                (loss.item(), norm.item()), abs=1e-4
            )
    torch.testing.assert_close(as_witness(trainer.model).state_dict(), witness.state_dict())
