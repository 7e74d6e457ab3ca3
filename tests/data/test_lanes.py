import json
import os
import re
import signal
from collections import Counter

import psutil
import pytest
import torch

from bytelatent.core.errors import UserError
from bytelatent.data.config import DataConfig
from bytelatent.data.corpus import Corpus
from bytelatent.data.lanes import Mixture
from bytelatent.data.loader import PackedText
from bytelatent.data.permutation import permute
from bytelatent.data.tokenizers import ByteTokenizer
from tests.helpers import write_jsonl


class Ranks:
    """The loaders of a whole job."""

    def __init__(self, root, ranks=1, saved=None, seed=0, tokenizer=None, **settings):
        base = {"sources": {"a": 1}, "seq_len": 16, "global_batch_size": 12, "load_async": False}
        config = DataConfig(root_dir=str(root), batch_size=1, **(base | settings)).for_ranks(ranks)
        mixture = Mixture(
            config, Corpus.find(config).training(), tokenizer or ByteTokenizer({}), seed
        )
        self.loaders = [PackedText(mixture, rank, ranks, saved) for rank in range(ranks)]

    def batches(self, updates):
        batches = [b for _ in range(updates) for each in self.loaders for b in each.next_update()]
        return sorted(batches, key=lambda batch: batch.row_ids.item())

    def rows(self, updates):
        return [batch.tokens[0].tolist() for batch in self.batches(updates)]

    def state(self):
        merged = {key: value for each in self.loaders for key, value in each.state().items()}
        return json.loads(json.dumps(merged))

    def close(self):
        for loader in self.loaders:
            loader.close()


def numbered(root, count, files=1, source="a"):
    texts = [f"[{source}{number}{'.' * (number % 23)}]" for number in range(count)]
    cuts = [count * n * n // files**2 for n in range(files + 1)]
    for n in range(files):
        write_jsonl(root / source / f"{source}.chunk.{n:02}.jsonl", texts[cuts[n] : cuts[n + 1]])


def names_by_lane(rows, lanes=12):
    texts = (
        ByteTokenizer({}).decode([t for row in rows[n::lanes] for t in row]) for n in range(lanes)
    )
    return [re.findall(r"\[(\w+)\.*\]", text) for text in texts]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(permute(index, size, seed=5) for index in range(size)) == list(range(size))


def test_the_order_of_data_is_pinned(tmp_path):
    assert [permute(index, 10**12, seed=7) for index in range(2)] == [317790268055, 247057790510]
    numbered(tmp_path, 50)
    numbered(tmp_path, 50, source="b")
    rows = Ranks(tmp_path, sources={"a": 1, "b": 30}).rows(8)
    assert names_by_lane(rows)[0][:4] == ["b24", "b1", "b34", "b40"]


@pytest.mark.parametrize("files", [1, 3, 7])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_each_pass_yields_every_document_once_in_a_new_order(files, ranks, tmp_path):
    numbered(tmp_path, 101, files)
    lanes = names_by_lane(Ranks(tmp_path, ranks).rows(40))
    stream = [name for names in zip(*lanes, strict=False) for name in names]
    first, second = stream[:101], stream[101:202]
    assert sorted(first) == sorted(second) == sorted(f"a{n}" for n in range(101))
    assert first != second


def test_rows_depend_on_the_seed_but_not_on_files_ranks_or_workers(tmp_path):
    numbered(tmp_path / "one", 40)
    numbered(tmp_path / "many", 40, files=5)
    expected = Ranks(tmp_path / "one").rows(9)
    job = Ranks(tmp_path / "many", 2, load_async=True, num_workers=2, prefetch_size=3)
    assert job.rows(9) == expected
    job.close()
    assert Ranks(tmp_path / "one", seed=1).rows(9) != expected


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_resume_on_other_ranks_gives_the_same_rows(ranks, tmp_path):
    numbered(tmp_path, 30)
    numbered(tmp_path, 2, source="b")
    settings = {"sources": {"a": 3, "b": 1}, "n_views": 3}
    first = Ranks(tmp_path, 2, load_async=True, **settings)
    rows = first.rows(7)
    first.close()
    rows += Ranks(tmp_path, ranks, first.state(), **settings).rows(13)
    assert rows == Ranks(tmp_path, **settings).rows(20)


def test_weights_are_shares_of_tokens(tmp_path):
    write_jsonl(tmp_path / "a/a.jsonl", ["a" * 10] * 50)
    write_jsonl(tmp_path / "b/b.jsonl", ["b" * 1000] * 50)
    job = Ranks(tmp_path, sources={"a": 50, "b": 50}, seq_len=1024, add_bos=False, add_eos=False)
    letters = Counter(ByteTokenizer({}).decode([token for row in job.rows(40) for token in row]))
    assert letters["a"] / letters.total() == pytest.approx(0.5, abs=0.02)
    statistics = job.loaders[0].statistics()
    assert statistics["tokens/a"] == pytest.approx(letters["a"], abs=12)
    assert statistics["passes/a"] == pytest.approx(letters["a"] / 500, rel=0.01)


def test_after_a_change_of_weights_each_source_goes_on_from_its_next_document(tmp_path):
    for source in "ab":
        numbered(tmp_path, 5000, source=source)
    before = Ranks(tmp_path, sources={"a": 1, "b": 1})
    rows = before.rows(100)
    later = Ranks(tmp_path, saved=before.state(), sources={"a": 2, "b": 1}).rows(300)
    for source in "ab":
        alone = names_by_lane(Ranks(tmp_path, sources={source: 1}).rows(400))
        for mixed, expected in zip(names_by_lane(rows + later), alone, strict=True):
            taken = [name for name in mixed if name.startswith(source)]
            assert taken == expected[: len(taken)]
    counts = Counter(name[0] for lane in names_by_lane(later) for name in lane)
    assert counts["a"] / counts["b"] == pytest.approx(2, rel=0.15)


def test_another_global_batch_repeats_no_document(tmp_path):
    numbered(tmp_path, 1000)
    before = Ranks(tmp_path)
    lanes = names_by_lane(before.rows(10))
    lanes += names_by_lane(Ranks(tmp_path, saved=before.state(), global_batch_size=5).rows(20), 5)
    names = [name for lane in lanes for name in lane]
    assert len(set(names)) == len(names) > 100


@pytest.mark.parametrize(
    ("texts", "message"), [("abcd", "has 4 now"), ("abx", "has others"), ("bac", "has others")]
)
def test_a_source_that_has_changed_is_refused(texts, message, tmp_path):
    write_jsonl(tmp_path / "a/1.jsonl", "abc")
    saved = Ranks(tmp_path).state()
    write_jsonl(tmp_path / "a/1.jsonl", "a")
    write_jsonl(tmp_path / "a/2.jsonl", "bc")
    Ranks(tmp_path, saved=saved)
    write_jsonl(tmp_path / "a/1.jsonl", texts[:1])
    write_jsonl(tmp_path / "a/2.jsonl", texts[1:])
    with pytest.raises(UserError, match=f"had 3 documents.*{message}"):
        Ranks(tmp_path, saved=saved)


def test_a_scheduled_mix_equals_one_changed_by_hand_whatever_is_prefetched(tmp_path):
    for source in "abc":
        numbered(tmp_path, 500, source=source)
    first, second = {"a": 1, "b": 1}, {"a": 1, "b": 2, "c": 5}
    before = Ranks(tmp_path, sources=first)
    expected = before.rows(9) + Ranks(tmp_path, saved=before.state(), sources=second).rows(40)
    settings = {"sources": first, "sources_after": {9: second}, "load_async": True}
    job = Ranks(tmp_path, 2, **settings)
    rows = job.rows(12)
    job.close()
    job = Ranks(tmp_path, 1, job.state(), **settings)
    assert rows + job.rows(37) == expected
    job.close()
    assert "c" in ByteTokenizer({}).decode([token for row in expected[-99:] for token in row])


def test_a_batch_is_shifted_views_with_masks_at_documents(tmp_path):
    write_jsonl(tmp_path / "a/a.jsonl", ["ab"])
    settings = {"seq_len": 6, "global_batch_size": 1, "n_views": 3}
    first, second = Ranks(tmp_path, doc_masking=True, **settings).batches(2)
    bos, a, b, eos = 1, 101, 102, 2
    assert first.tokens.tolist() == [[bos, a, b, eos, bos, a]]
    assert first.targets.tolist() == [[a, b, eos, bos, a, b]]
    assert first.extras["later_targets"].tolist() == [[[b, eos, bos, a, b, eos]]]
    assert first.loss_weights.tolist() == [[1, 1, 1, 0, 1, 1]]
    assert second.tokens.tolist() == [[b, eos, bos, a, b, eos]]
    assert second.positions.tolist() == [[0, 1, 0, 1, 2, 3]]
    assert second.segment_ids.tolist() == [[0, 0, 1, 1, 1, 1]]
    [plain] = Ranks(tmp_path, **settings).batches(1)
    assert plain.segment_ids is None
    assert plain.loss_weights.all()
    assert torch.equal(plain.positions[0], torch.arange(6))


def test_large_token_ids_survive(tmp_path):
    numbered(tmp_path, 3)
    tokenizer = ByteTokenizer({})
    tokenizer.bos_id = 70_000
    assert Ranks(tmp_path, tokenizer=tokenizer).rows(1)[0][0] == 70_000


def test_a_killed_worker_is_reported_and_loses_no_row(tmp_path):
    numbered(tmp_path, 30)
    job, others = Ranks(tmp_path, load_async=True, seq_len=8192), set(psutil.Process().children())
    rows = job.rows(1)
    [worker] = set(psutil.Process().children()) - others
    os.kill(worker.pid, signal.SIGKILL)
    with pytest.raises(UserError, match="data worker ended"):
        job.rows(1)
    assert rows + job.rows(1) == Ranks(tmp_path, seq_len=8192).rows(2)
    job.close()
    assert set(psutil.Process().children()) <= others


@pytest.mark.parametrize(
    ("rows", "batch_size", "ranks", "remedy"),
    [(10, 1, 4, "Use 8 or 12 rows"), (12, 4, 2, "Use data.batch_size=3")],
)
def test_a_batch_that_does_not_divide_is_refused(rows, batch_size, ranks, remedy):
    config = DataConfig(sources={"a": 1}, global_batch_size=rows, batch_size=batch_size)
    with pytest.raises(UserError, match=remedy):
        config.for_ranks(ranks)
