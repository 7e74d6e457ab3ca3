"""A whole step's loss and gradients against TRL's, on one rank and on two."""

import pytest
import torch
from trl.experimental.gkd import GKDTrainer

import bytelatent as bl
from bytelatent.pretrained.hf.families import FAMILIES
from bytelatent.pretrained.hf.weights import stacks
from bytelatent.system.files import read_rows
from tests.helpers import on_ranks
from tests.posttrain.runs import first_step, source, tiny
from tests.posttrain.test_witnesses import load

RECORDS = [{"prompt": f"What is {n}{'1' * n}?", "completion": " It" + "." * n} for n in range(8)]
BOS, EOS, FIRST_BYTE, IGNORED = 1, 2, 4, -100
# Our settings -> TRL's beta and temperature.
DIVERGENCES = {
    "objective.divergence=forward_kl": (0.0, 1.0),
    "objective.divergence=reverse_kl objective.temperature=2": (1.0, 2.0),
    "objective.divergence=jsd objective.jsd_beta=0.3 objective.temperature=0.7": (0.3, 0.7),
}
DATA = {
    "replies": "data.packing=false",
    "packed": "data.packing=true data.global_batch_size=2 data.batch_size=1",
    "text": "objective.records=text data.doc_masking=false data.load_async=false",
    "samples": "objective.on_policy=1 objective.rollout.max_new_tokens=9",
}
CASES = [(data, divergence) for data in DATA for divergence in DIVERGENCES]


def config_of(data, divergence, student, teacher, folder, name="run"):
    settings = f"init_from={student} objective.teacher={teacher} {DATA[data]} {divergence}"
    if data != "text":
        settings += f" {source(folder, RECORDS)}"
    return tiny("distill", folder / name, settings)


def ids_of(text):
    return [FIRST_BYTE + byte for byte in text.encode()]


class KeepsRows(bl.Callback):
    """The first update's rows, each as its tokens and their targets."""

    def before_step(self, loop):
        loop._batches = loop.source.next_update()
        self.rows = [
            (tokens, targets.masked_fill(weights == 0, IGNORED))
            for batch in loop._batches
            for tokens, targets, weights in zip(
                batch.tokens, batch.targets, batch.loss_weights, strict=True
            )
        ]


def rows_of_records():
    rows = []
    for record in RECORDS:
        prompt, reply = [BOS, *ids_of(record["prompt"])], [*ids_of(record["completion"]), EOS]
        targets = [IGNORED] * (len(prompt) - 1) + reply
        rows.append((torch.tensor(prompt + reply[:-1]), torch.tensor(targets)))
    return rows


def logits_of(model, rows):
    """[1, all rows' tokens, vocabulary], from one plain sequence at a time."""
    return torch.cat([model(tokens[None]).logits for tokens, _ in rows], 1)


def assert_matches(row, gradients, loss, model, shape):
    loss.backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    actual = {stack.name: stack.join(gradients) for stack in stacks(FAMILIES["llama"], shape)}
    assert loss > 1e-2 and max(each.abs().max() for each in expected.values()) > 1e-2
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("data", "divergence"), CASES)
def test_a_step_matches_trl(data, divergence, student, teacher, tmp_path):
    kept = KeepsRows()
    config = config_of(data, divergence, student, teacher, tmp_path)
    row, gradients, ours = first_step(config, callbacks=[kept])
    rows = kept.rows if data in ("text", "samples") else rows_of_records()
    loss = GKDTrainer.generalized_jsd_loss(
        logits_of(theirs := load(student), rows),
        logits_of(load(teacher), rows).detach(),
        torch.cat([targets for _, targets in rows])[None],
        *DIVERGENCES[divergence],
    )
    assert_matches(row, gradients, loss, theirs, ours.model.config)


def test_the_labels_add_their_weighted_cross_entropy(student, teacher, tmp_path):
    config = config_of("replies", "objective.label_weight=0.4", student, teacher, tmp_path)
    row, gradients, ours = first_step(config)
    rows, theirs = rows_of_records(), load(student)
    logits, targets = logits_of(theirs, rows), torch.cat([targets for _, targets in rows])
    taught = logits_of(load(teacher), rows).detach()
    loss = GKDTrainer.generalized_jsd_loss(logits, taught, targets[None], beta=0)
    loss = loss + 0.4 * torch.nn.functional.cross_entropy(logits[0], targets)
    assert_matches(row, gradients, loss, theirs, ours.model.config)


def test_the_samples_follow_their_prompts_and_are_all_that_is_scored(student, teacher, tmp_path):
    kept = KeepsRows()
    first_step(config_of("samples", "", student, teacher, tmp_path), callbacks=[kept])
    replies = {}
    for tokens, targets in kept.rows:
        scored = (targets != IGNORED).nonzero()[:, 0]
        assert tokens[scored[1:]].equal(targets[scored[:-1]])
        assert len(scored) == 9 or targets[scored[-1]] == EOS
        prompt = bytes((tokens[1 : scored[0] + 1] - FIRST_BYTE).tolist()).decode()
        replies[prompt] = [each - FIRST_BYTE for each in targets[scored].tolist()]
    assert replies.keys() == {record["prompt"] for record in RECORDS}
    shown = read_rows(tmp_path / "run/rollouts.jsonl")
    assert len(shown) == 4
    for each in shown:
        reply = bytes(byte for byte in replies[each["prompt"]] if byte >= 0)
        assert each["text"] == reply.decode(errors="replace")


def first_steps(configs):
    return [(row["loss"], gradients) for row, gradients, _ in map(first_step, configs)]


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([CASES[n] for n in (2, 4, 6, 9)], id="each kind"),
        pytest.param(CASES, id="each pair", marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_two_ranks_find_the_loss_and_gradients_of_one(cases, student, teacher, tmp_path):
    alone, shared = (
        [config_of(*case, student, teacher, tmp_path, f"{name}{n}") for n, case in enumerate(cases)]
        for name in ("alone", "shared")
    )
    expected = first_steps(alone)
    for actual in on_ranks(2, first_steps, shared):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
