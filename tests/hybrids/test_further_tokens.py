import json
import random
from collections import Counter
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from scipy.stats import chisquare
from transformers.modeling_layers import MtpModel

import bytelatent as bl
from bytelatent.core.batch import Batch
from bytelatent.generation import speculation
from bytelatent.generation.acceptance import Sampler
from bytelatent.generation.config import Sampling
from bytelatent.generation.decoding import decode
from bytelatent.generation.sampling import distribution
from bytelatent.objectives.further_tokens import WithFurtherTokens
from bytelatent.objectives.next_token import NextToken
from bytelatent.pretrained.export import export, export_adapters
from bytelatent.pretrained.locate import locate
from tests.helpers import column, debug_config, fit, logits_of, random_decoder, run_here
from tests.pretrained.families import TOKENS, random_model, reload

BRIEFLY = ["steps=2", "eval=none", "data.load_async=false"]


def further_logits(model, tokens):
    def read(head, hidden):
        return [head.with_weight(each.weight).logits(each.hidden) for each in head.further]

    return model.train()(tokens, torch.arange(tokens.shape[1]).expand_as(tokens), read)


@pytest.mark.parametrize("case", ["deepseek_v3", "glm4_moe"])
def test_the_extra_layer_is_exported_for_transformers_and_imported_when_asked_for(case, tmp_path):
    random_model(case).save_pretrained(tmp_path / "in")
    settings = [*BRIEFLY, "model.mtp.depth=1", "optim.lr=0.02"]
    fit(debug_config(tmp_path / "run", f"init_from={tmp_path}/in", *settings))
    export(locate(tmp_path / "run"), out := tmp_path / "out", "fp32", 1e9, check=True)
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == 1
    tensors = load_file(out / "model.safetensors")
    assert torch.equal(tensors["model.layers.3.shared_head.head.weight"], tensors["lm_head.weight"])

    trunk = type(random_model(case)).from_pretrained(out, experts_implementation="eager")
    trunk._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]  # It knows only V3's 61.
    module = MtpModel.from_pretrained(trunk).layers[0]
    hidden, places = trunk.model(TOKENS[:, :-1]).last_hidden_state, torch.arange(39)[None]
    causal = torch.full((1, 1, 39, 39), -torch.inf).triu(1)
    angles = trunk.model.rotary_emb(hidden, places)
    states = module(trunk.model.embed_tokens(TOKENS[:, 1:]), hidden, angles, causal, places, None)
    with bl.Trainer(debug_config(tmp_path / "again", f"init_from={out}", *settings)) as trainer:
        [found] = further_logits(trainer.model, TOKENS)
    torch.testing.assert_close(found[:, :-1], trunk.lm_head(states), rtol=0, atol=1e-4)

    assert (
        bl.load(out)._decoder.config.mtp.depth == 0
        and bl.load(out, draft_tokens=1)._decoder.config.mtp.depth == 1
    )
    with pytest.raises(bl.UserError, match="predicts 0 further"):
        bl.load(tmp_path / "in", draft_tokens=1)

    run_here("export", f"model_path=[{out},{out}]", f"out={tmp_path}/mean", "dtype=fp32")
    torch.testing.assert_close(load_file(tmp_path / "mean/model.safetensors"), tensors)
    fit(debug_config(tmp_path / "lora", f"init_from={out}", *BRIEFLY, "lora.rank=2"))
    export_adapters(locate(tmp_path / "lora"), tmp_path / "adapter", "fp32")
    with pytest.raises(bl.UserError, match="predicts 0 further"):  # and not the bare base
        bl.load(tmp_path / "adapter", draft_tokens=1)


def test_another_family_is_exported_without_its_further_heads(tmp_path):
    fit(debug_config(tmp_path / "run", *BRIEFLY, "model.mtp={depth:2,kind:parallel}"))
    export(locate(tmp_path / "run"), tmp_path / "out", "fp32", 1e9, check=True)
    tokens = TOKENS % 256
    torch.testing.assert_close(
        bl.load(tmp_path / "run").logits(tokens), reload(tmp_path / "out")(tokens).logits
    )


def sums_of(model, batch):
    objective = WithFurtherTokens(NextToken(), model.config.mtp)
    batch = objective.prepare(batch)
    sums = model.train()(
        batch.tokens,
        batch.positions,
        lambda head, hidden: objective.sums(batch, head, hidden),
        segment_ids=batch.segment_ids,
    )
    return sums, objective.counts(batch)


@pytest.mark.parametrize("kind", ["sequential", "parallel"])
def test_each_depth_predicts_its_own_documents_tokens_and_packing_changes_nothing(kind):
    model, lengths = random_decoder(mtp={"depth": 2, "kind": kind}), [9, 1, 2, 12]
    texts = [torch.randint(260, (length + 1,)) for length in lengths]
    weights = [torch.rand(length).round() for length in lengths]
    expected, counts = [0, 0], [0, 0]
    for text, own in zip(texts, weights, strict=True):
        for depth, logits in enumerate(further_logits(model, text[None, :-1]), 1):
            losses = F.cross_entropy(logits[0, :-depth], text[depth + 1 :], reduction="none")
            expected[depth - 1] += (losses * own[depth:]).sum()
            counts[depth - 1] += own[depth:].sum().item()

    def row(pieces):
        return torch.cat(list(pieces))[None]

    inputs, targets = row(text[:-1] for text in texts), row(text[1:] for text in texts)
    positions, segments = row(map(torch.arange, lengths)), torch.tensor(lengths)
    batch = Batch(
        inputs, targets, row(weights), positions, None, torch.repeat_interleave(segments)[None]
    )
    sums, found_counts = sums_of(model, batch)
    found = [sums["mtp/loss_1"], sums["mtp/loss_2"]]
    assert [found_counts["mtp/loss_1"], found_counts["mtp/loss_2"]] == counts
    torch.testing.assert_close(found, expected)
    gradients = [
        torch.autograd.grad(sum(each), model.parameters(), materialize_grads=True)
        for each in (found, expected)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_parallel_heads_minimise_linguas_sum_and_the_log_has_the_next_tokens_loss(tmp_path):
    settings = [*BRIEFLY, "model.mtp={depth:2,kind:parallel}", "data.n_views=4", "optim.clip=null"]
    settings += ["data.doc_masking=false"]
    with bl.Trainer(debug_config(tmp_path / "a", *settings)) as trainer:
        model, batches = trainer.model, trainer._loop.source.next_update()
        tokens = torch.cat([each.tokens for each in batches])
        later = torch.cat([each.extras["later_targets"] for each in batches]).unbind(1)
        logits = [logits_of(model, tokens), *further_logits(model, tokens)]
        views = zip(logits, [torch.cat([each.targets for each in batches]), *later], strict=True)
        losses = [F.cross_entropy(each.mT, targets) for each, targets in views]
        expected = torch.autograd.grad(sum(losses), model.parameters())
    with bl.Trainer(debug_config(tmp_path / "b", *settings)) as trainer:
        row = trainer.step()
        torch.testing.assert_close([each.grad for each in trainer.model.parameters()], expected)
    found = [row[name] for name in ("loss", "mtp/loss_1", "mtp/loss_2")]
    assert found == pytest.approx([each.item() for each in losses])


def texts_of(decoding, model, prompts, sampling, seeds, end=None):
    texts = [[] for _ in prompts]
    for step in decoding(model, prompts, sampling, seeds, lambda row: texts[row][-1:] == [end]):
        for row, token in step.items():
            texts[row].append(token)
    return texts


@pytest.mark.parametrize(
    "settings",
    [
        {"mtp": {"depth": 1}, "positions": "learned", "max_seqlen": 32},
        {"mtp": {"depth": 3, "kind": "parallel"}, "sliding_window": 5, "smear": True},
        {"mtp": {"depth": 2}, "mixers": ["gated_deltanet", "attention"], "attention_sinks": True},
        {"mtp": {"depth": 2}, "mixers": ["min_gru", "mamba2"], "multiple_of": 8},
    ],
)
def test_greedy_text_is_the_same_with_drafts(settings, monkeypatch):
    model, sampling = random_decoder(vocab_size=4, **settings), Sampling(max_new_tokens=24)
    prompts = [[row % 4, *random.Random(row).choices(range(4), k=row)] for row in range(8)]
    accepted, judge = Counter(), Sampler.judge

    def counting(*arguments):
        counts, tokens = judge(*arguments)
        accepted.update(counts.tolist())
        return counts, tokens

    monkeypatch.setattr(Sampler, "judge", counting)
    for end in (None, 2):
        expected = texts_of(decode, model, prompts, sampling, range(8), end)
        found = texts_of(speculation.decode_speculatively, model, prompts, sampling, range(8), end)
        assert found == expected
    assert accepted[0] and accepted[1], "Both rejection and acceptance are to be tried."


@pytest.mark.parametrize(
    ("kind", "top_k", "draw"),
    [("sequential", None, None), ("parallel", 3, None), ("parallel", None, "race")],
)
def test_sampled_text_has_the_trunks_distribution(kind, top_k, draw):
    model = random_decoder(vocab_size=4, mtp={"depth": 2, "kind": kind})
    sampling, rows = Sampling(max_new_tokens=4, temperature=2.0, top_k=top_k, draw=draw), 4000
    texts = texts_of(
        speculation.decode_speculatively, model, [[1, 2]] * rows, sampling, range(rows)
    )
    endings = torch.tensor(list(product(range(4), repeat=4)))
    logits = logits_of(model, F.pad(endings, (2, 0)) + torch.tensor([1, 2, 0, 0, 0, 0]))[:, 1:-1]
    least = logits.topk(top_k or 4).values[..., -1:]
    shares = (logits / 2).where(logits >= least, -torch.inf).softmax(-1)
    torch.testing.assert_close(distribution(logits, sampling), shares)
    expected = rows * shares.double().gather(2, endings[..., None]).prod(1)[:, 0].detach()
    seen = Counter(map(tuple, texts))
    found = torch.tensor([seen[tuple(each)] for each in endings.tolist()]).double()
    assert not found[expected == 0].any()

    def pooled(counts):
        return torch.cat([counts[expected >= 5], counts[expected < 5].sum()[None]])

    assert chisquare(pooled(found), pooled(expected) * rows / expected.sum()).pvalue > 0.01
    alone = texts_of(speculation.decode_speculatively, model, [[1, 2]], sampling, [7])
    assert alone == texts[7:8]


def test_the_drafts_in_generation_are_the_predictions_of_training():
    model = random_decoder(mtp={"depth": 2})
    prompts, sampling = [[5, 6, 7, 8], [9]], Sampling(temperature=5.0)
    sampler = Sampler(sampling, [random.Random(row) for row in range(2)], None)
    with torch.no_grad():
        batch = speculation._Batch(model, sampler, prompts, 30)
        texts = [a + b for a, b in zip(prompts, batch.read_prompts(prompts), strict=True)]
        for step in range(8):
            for row, text in enumerate(texts):
                drafted = [*text, int(batch._drafts[0].token[row])]
                logits = further_logits(model, torch.tensor([drafted]))
                # Only the first module's cache never has a rejected draft.
                for depth in range(1 if step else 2):
                    expected = distribution(logits[depth][0, -3], sampling)
                    torch.testing.assert_close(batch._drafts[depth].chances[row], expected)
            model.eval()
            texts = [a + b for a, b in zip(texts, batch.check_drafts(), strict=True)]
    assert max(map(len, texts)) > 4 + 1 + 8


def test_fine_tuning_trains_the_module_only_if_asked_and_validates_without_it(tmp_path):
    fit(debug_config(tmp_path / "base", *BRIEFLY, "model.mtp.depth=1"))
    settings = ["+experiment=sft", "+scale=tiny", "steps=2", "checkpoint.eval.every=2"]
    settings += [f"init_from={tmp_path}/base", "data.load_async=false", "data.seq_len=64"]
    for depth in (0, 1):
        folder = tmp_path / str(depth)
        fit(bl.load_config([*settings, f"dump_dir={folder}", f"model.mtp.depth={depth}"]))
        assert bl.load(folder)._decoder.config.mtp.depth == depth
    assert column(tmp_path / "0")[0] == column(tmp_path / "1")[0]
    assert column(tmp_path / "1", "mtp/loss_1")[0] > 0
