import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import bytelatent as bl
from bytelatent.data.examples.example import UNSCORED, Example
from bytelatent.data.examples.loader import to_batch
from bytelatent.models.ops import chunked
from bytelatent.objectives.block_diffusion import BlockDiffusion
from bytelatent.objectives.config import BlockDiffusionConfig
from bytelatent.run.preflight import preflight
from tests.diffusion.conftest import CANVAS, VOCABULARY
from tests.posttrain.runs import source, tiny


def prepared(rows, canvas=CANVAS, blocks=3, is_masked=False, seed=0):
    objective = BlockDiffusion(BlockDiffusionConfig(), canvas, VOCABULARY, is_masked, seed)
    tokens = [4 + 7 * n % 250 for n in range(9 + blocks * canvas)]
    example = Example.of(tokens, [UNSCORED] * 9 + tokens[9:])
    return objective, objective.prepare(to_batch({row: [example] for row in rows}, len(tokens) + 5))


@torch.no_grad()
def test_a_canvas_sees_neither_its_own_clean_tokens_nor_later_ones(gemma):
    model, (_, batch) = bl.load(gemma)._decoder, prepared(range(12))

    def canvas_logits(tokens):
        read = lambda head, hidden: head.logits(hidden[:, -CANVAS:])  # noqa: E731
        return model(tokens, batch.positions, read, **batch.model_inputs)

    starts, places = batch.positions[:, [-CANVAS]], torch.arange(batch.tokens.shape[1])
    assert set(starts.flatten().tolist()) == {9, 17, 25}
    is_hidden = (places >= starts) & (places < len(places) - CANVAS)
    expected = canvas_logits(batch.tokens)
    assert (canvas_logits(batch.tokens.masked_fill(is_hidden, 5)) - expected).abs().max() < 1e-5
    for seen in (places == starts - 1, places == len(places) - 1):
        change = canvas_logits(batch.tokens.masked_fill(seen, 3)) - expected
        assert change[:, 0].abs().amax(1).min() > 1e-3


@pytest.mark.parametrize("is_masked", [False, True])
def test_the_share_of_corrupted_tokens_follows_each_examples_rate(is_masked):
    objective, batch = prepared(range(400), canvas=1024, blocks=2, is_masked=is_masked)
    rates = torch.stack([objective.noise(row).rate for row in range(400)]).float()
    noisy, answer = batch.tokens[:, -1024:], batch.targets[:, -1024:]
    assert ((noisy != answer).float().mean(1) - rates).abs().max() < 0.06
    assert (rates.sort().values - torch.linspace(0, 1, 400)).abs().max() < 0.08
    assert 160 < len(batch.model_inputs["conditioned"]) < 240
    assert 160 < (batch.positions[:, -1024] == 9).sum() < 240
    ids, weights = noisy[noisy != answer].unique().tolist(), batch.loss_weights[:, -1024:]
    assert ids == ([VOCABULARY] if is_masked else list(range(VOCABULARY)))
    expected = (noisy != answer) / rates[:, None] if is_masked else torch.ones_like(weights)
    torch.testing.assert_close(weights, expected)


def test_noise_follows_the_seed_and_the_row_alone():
    together, alone, reseeded = (
        prepared(r, seed=s)[1] for r, s in (([3, 4], 0), ([4], 0), ([4], 1))
    )
    assert torch.equal(together.tokens[1:], alone.tokens)
    assert not torch.equal(reseeded.tokens, alone.tokens)


def examples_of(folder, records, settings=""):
    settings = f"data.tokenizer.name=bytes data.seq_len=32 data.shuffle=false {settings}"
    plan = preflight(
        tiny("block_diffusion", folder / "run", settings, source(folder, records)), 1
    ).plan
    return [plan.examples_of(row)[0] for row in range(len(plan))]


def test_the_last_reply_is_filled_with_eos_to_whole_canvases(tmp_path):
    turns = [{"role": role, "content": "ab"} for role in ("user", "assistant") * 2]
    records = [{"prompt": "ab", "completion": "cdefg"}, {"messages": turns}]
    plain, chat = examples_of(tmp_path, records, "data.seq_len=128")
    assert plain.cells["target"].tolist() == [UNSCORED] * 3 + [b + 4 for b in b"cdefg"] + [2] * 3
    assert chat.is_scored.sum() == 4 and chat.is_scored[-4:].all()


def test_what_does_not_fit_is_named_and_counted(tmp_path, caplog):
    long_reply, long_prompt = ({"prompt": "p" * p, "completion": "c" * 20} for p in (17, 29))
    [cut] = examples_of(tmp_path, [long_reply, long_prompt])
    assert (len(cut), cut.is_scored.sum()) == (30, 12)
    assert "1 example(s) have a response whose canvases of 4 tokens do not fit" in caplog.text
    assert "1 example(s) have a prompt that leaves no canvas of 4 tokens" in caplog.text
    with pytest.raises(bl.UserError, match=r"no example.*data.seq_len=32, and are dropped.*jsonl"):
        examples_of(tmp_path, [long_reply], "data.overlong=drop")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.diffusion.canvas_length=256", "at least one canvas.*below data.seq_len"),
        ("data.packing=true", "one example in each row"),
        ("objective=sft model.diffusion.canvas_length=4", "trains by objective=block_diffusion"),
        ("model.positions=alibi", "needs model.positions=rope"),
        ("distributed.pp_size=2", "neither pipeline nor context"),
        ("distributed.tp_size=2 model.diffusion.canvas_length=5", "does not divide"),
    ],
)
def test_impossible_runs_are_refused(tmp_path, settings, message):
    with pytest.raises(bl.UserError, match=message):
        preflight(tiny("block_diffusion", tmp_path, settings), 2)


def test_training_never_holds_the_logits_of_a_whole_row_or_canvas(tmp_path, monkeypatch):
    monkeypatch.setitem(chunked.CHUNK_LOGITS, "cpu", 5 * 2050)
    settings = "model.vocab_size=2050 model.diffusion.canvas_length=16 data.batch_size=1"
    heights = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (2050,):
                heights.append(result.numel() // 2050)
            return result

    with bl.Trainer(tiny("diffusion_gemma_gsm8k", tmp_path, settings)) as trainer, Watch():
        trainer.step()
    assert max(set(heights) - {64}) <= 5  # 64 is the table, transposed


def test_the_frozen_router_does_not_move(tmp_path):
    with bl.Trainer(tiny("diffusion_gemma_gsm8k", tmp_path)) as trainer:
        before = {name: t.clone() for name, t in trainer.model.state_dict().items()}
        for _ in range(4):
            trainer.step()
    still = {name for name, t in trainer.model.state_dict().items() if torch.equal(t, before[name])}
    assert still == {name for name in before if "router" in name or name.endswith("_scale")}
    assert sum("router" in name for name in still) == 8


def test_padding_changes_neither_the_loss_nor_the_experts_load(tmp_path):
    def first_row(multiple):
        settings = f"data.pad_to_multiple={multiple}"
        with bl.Trainer(tiny("diffusion_gemma_gsm8k", tmp_path / str(multiple), settings)) as run:
            row = run.step()
        return [row[key] for key in ("loss", "grad_norm", "experts/max_load")]

    assert first_row(1) == pytest.approx(first_row(64), rel=1e-5)
