import gzip
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bytelatent.core.errors import UserError
from bytelatent.data.tokenizers import ByteTokenizer
from tests.data.test_lanes import Ranks
from tests.data.test_megatron import documents_of, write_by_hand
from tests.data.test_sources import CLEAN, FILES, read

repeatably = settings(max_examples=100, deadline=None, derandomize=True, database=None)
FORMS = {
    "jsonl": lambda records: "\n".join(json.dumps(each) for each in records).encode(),
    "jsonl.gz": lambda records: gzip.compress(FORMS["jsonl"](records)),
    "json": lambda records: json.dumps(records, ensure_ascii=False).encode("utf-16"),
}


@repeatably
@given(st.data())
def test_no_token_is_lost_or_repeated_within_a_pass(data):
    files = data.draw(st.lists(st.lists(st.text(max_size=12), max_size=6), min_size=1).filter(any))
    lanes, length = data.draw(st.sampled_from([1, 2, 6, 12])), data.draw(st.integers(1, 30))
    layouts = st.sampled_from([n for n in (1, 2, 3, 4, 6) if lanes % n == 0])
    stretches = data.draw(st.lists(st.tuples(layouts, st.integers(0, 5)), max_size=4))
    texts = []
    with tempfile.TemporaryDirectory() as name:
        Path(name, "a").mkdir()
        for number, file in enumerate(files):
            records = [{"text": f"{len(texts) + n}:{text}"} for n, text in enumerate(file)]
            texts += [record["text"] for record in records]
            form = data.draw(st.sampled_from(list(FORMS)))
            Path(name, f"a/{number:03}.{form}").write_bytes(FORMS[form](records))
        for_two_passes = (2 * len(texts) // lanes + 2) * 60 // length + 1
        rows, saved = [], None
        for ranks, updates in [*stretches, (1, for_two_passes)]:
            job = Ranks(name, ranks, saved, global_batch_size=lanes, seq_len=length)
            rows, saved = rows + job.rows(updates), job.state()
    by_lane = [
        bytes(max(0, t - 4) if t > 3 else 255 - t for row in rows[n::lanes] for t in row)
        for n in range(lanes)
    ]
    bos, eos = (bytes([255 - id_]) for id_ in (ByteTokenizer.bos_id, ByteTokenizer.eos_id))
    whole = [[part.removeprefix(bos).decode() for part in lane.split(eos)[:-1]] for lane in by_lane]
    stream, count = [text for round_ in zip(*whole, strict=False) for text in round_], len(texts)
    assert sorted(stream[:count]) == sorted(stream[count : 2 * count]) == sorted(texts)


@st.composite
def mutated(draw, content):
    content = bytearray(content)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(content)))
        replaced = draw(st.sampled_from([0, 1, 1, 1, 4, 10**6]))
        content[at : at + replaced] = draw(
            st.binary(min_size=min(1, replaced), max_size=max(1, min(4, replaced)))
        )
    return bytes(content)


@pytest.mark.parametrize(
    "name",
    [
        "a.txt",
        "a.jsonl",
        "a.jsonl.gz",
        "a.jsonl.zst",
        "utf-16.jsonl",
        "array.json",
        "a.csv",
        "a.parquet",
        "stream.arrow",
        "file.arrow",
    ],
)
@repeatably
@given(st.data())
def test_a_mangled_file_gives_documents_or_a_clear_error(name, data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data.draw(mutated(FILES.get(name, CLEAN))))
        try:
            texts = read(Path(folder, name), max_bad_records=data.draw(st.integers(0, 2)))
        except UserError as error:
            assert name in str(error)
        else:
            assert all(text.encode() for text in texts)


@settings(repeatably, max_examples=400)
@given(st.data())
def test_a_mangled_megatron_index_gives_every_token_or_a_clear_error(data):
    with tempfile.TemporaryDirectory() as folder:
        prefix = write_by_hand(Path(folder, "a"), [[1, 2], [3], [4, 5, 6]], [0, 2, 3])
        index = prefix.with_suffix(".idx")
        index.write_bytes(data.draw(mutated(index.read_bytes())))
        try:
            documents = documents_of(prefix)
        except UserError as error:
            assert str(index) in str(error)
        else:
            assert [token for document in documents for token in document] == [1, 2, 3, 4, 5, 6]
