import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pytest
import zstandard
from pyarrow import feather, parquet

from bytelatent.core.errors import UserError
from bytelatent.data import embedded, sources
from bytelatent.data.config import SourcesConfig
from bytelatent.data.sources import Source, find_sources
from tests.helpers import write_jsonl

TEXTS = ["one", "twö\u2028lines\n", 'th,r;e\t"e"']
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()


def opened(path, **settings):
    return Source.find(str(path), SourcesConfig(**settings)).open_training(vocab_size=2**17)


def read(path, **settings):
    documents = opened(path, **settings)
    return [documents[number] for number in range(len(documents))]


def as_csv(delimiter=",", header="text"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["id", header], *enumerate(TEXTS)])
    return text.getvalue().encode()


def as_table(write):
    sink = io.BytesIO()
    write(pyarrow.table({"id": [1, 2, 3], "text": TEXTS}), sink)
    return sink.getvalue()


def write_arrow_stream(table, sink):
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=1).encode()
FILES = {
    "a.jsonl.gz": gzip.compress(CLEAN),
    "a.jsonl.zst": zstandard.compress(CLEAN[:20]) + zstandard.compress(CLEAN[20:]),
    "gzip by another name.jsonl": gzip.compress(CLEAN),
    "À B.JSONL": CLEAN,
    "utf-16.jsonl": CLEAN.decode().encode("utf-16"),
    "utf-16 unmarked.jsonl": CLEAN.decode().encode("utf-16-be"),
    "lines.json": CLEAN,
    "array.json": ARRAY,
    "array.json.gz": gzip.compress(ARRAY.decode().replace("\n", "\r\n").encode("utf-16")),
    "a.csv": as_csv(),
    "excel.CSV": b"\xef\xbb\xbf" + as_csv(";", " Text").replace(b"s\n", b"s\r\n") + b";\r\n",
    "a.tsv": as_csv("\t").decode().encode("utf-16"),
    "a.parquet": as_table(parquet.write_table),
    "stream.arrow": as_table(write_arrow_stream),
    "file.arrow": as_table(feather.write_feather),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents_and_fingerprint(name, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(FILES[name])
    assert read(tmp_path / "in") == read(tmp_path / "in" / name) == TEXTS
    clean = write_jsonl(tmp_path / "clean.jsonl", TEXTS)
    assert opened(tmp_path / "in").fingerprint == opened(clean).fingerprint


@pytest.mark.parametrize(
    "name", ["a.jsonl.gz", "a.jsonl.zst", "array.json", "a.parquet", "file.arrow"]
)
def test_a_file_that_is_cut_short_is_never_taken_for_a_whole_one(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name][:-7])
    with pytest.raises(UserError, match=f"Cannot read {tmp_path / name}"):
        read(tmp_path / name, max_bad_records=9)


def test_a_folder_of_text_files_passes_over_hidden_and_partial_ones(tmp_path):
    names = ["a.txt", "b/é c.TXT", "c.md", ".d.txt", ".git/e.txt", "f.txt.part", "g.tmp.txt"]
    for name, text, encoding in zip(
        names, TEXTS * 3, ["utf-8-sig", "utf-16", "utf-8"] * 3, strict=False
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert read(tmp_path) == [text.strip("\n") for text in TEXTS]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("file", ["a\nb\n \n\nc"]), ("paragraph", ["a\nb", "c"]), ("line", ["a", "b", "c"])],
)
def test_a_text_file_is_cut_as_the_config_says(unit, expected, tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n \n\nc")
    assert read(tmp_path / "a.txt", text_unit=unit) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b'id\ttext\n1\t"Open\n2\tsecond\n3\tis 5"', "line 2: a quote has swallowed rows"),
        ("a.csv", b"text,text\na,b", "column text twice"),
        ("a.csv", b"text\nHello, world", "line 2: it has 2 cell"),
        ("a.csv", b'text\n"never closed', "line 2: not valid CSV"),
        ("a.txt", b"one\ntwo\ncaf\xe9", "line 3: this is not UTF-8"),
        ("a.txt", "Привет, мир".encode("utf-16-le"), "this is not UTF-8"),
    ],
)
def test_what_would_be_misread_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_the_config_can_name_the_field(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "no", "body": "yes"}')
    assert read(tmp_path / "a.jsonl", text_field="body") == ["yes"]


def test_bad_records_are_skipped_and_counted_up_to_the_limit_of_a_source(tmp_path, caplog):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_bytes(b"{oops\n" + CLEAN + b'{"text": ""}')
    assert read(tmp_path, max_bad_records=2) == TEXTS * 2
    assert "2 empty and 2 bad record(s)" in caplog.text
    with pytest.raises(UserError, match=r"b\.jsonl, line 1.*\n.*max_bad_records=1"):
        read(tmp_path, max_bad_records=1)


@pytest.mark.parametrize(
    ("name", "opening"),
    [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n"), ("a.txt", "")],
)
def test_a_record_past_the_limit_is_refused_without_being_loaded(name, opening, tmp_path):
    (tmp_path / name).write_text(opening + "x" * 40_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"line \d: the record is larger than 1 MB"):
            read(tmp_path / name, max_record_mb=1)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n" + CLEAN.replace(b"\n", b"\n \n"),
        CLEAN.rstrip(),
        CLEAN.replace(b'"text"', b'"content"'),
        CLEAN.replace(b'{"text"', b'{"score": NaN, "text"'),
        CLEAN + b'{"text": ""}\n',
    ],
)
def test_ordinary_ways_of_saving_give_the_same_documents(content, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(content)
    assert read(tmp_path / "a.jsonl") == TEXTS


def test_a_lone_surrogate_becomes_a_replacement_character(tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", ["a\ud800b😀"])) == ["a\ufffdb😀"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + b'\n{"text": "cut', "line 5: this is not valid JSON"),
        (CLEAN + b'{"body": "x"}', r"line 4: it has no string in 'text' or 'content'.*body"),
        (CLEAN + b'{"text": 3}', "line 4: it has no string"),
        (CLEAN + b'["x"]', "line 4: this is not a JSON object"),
        (CLEAN + b'{"text": "\xe9"}', "line 4: this is not UTF-8"),
        (b"", "is empty"),
        (b'\n{"text": ""}\n', "is empty"),
    ],
)
def test_a_bad_file_is_named_with_its_line(content, message, tmp_path):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        read(tmp_path / "bad.jsonl")
    assert str(tmp_path / "bad.jsonl") in str(error.value)


def test_linguas_layout_keeps_validation_and_strays_out_of_training(tmp_path):
    names = [
        "a.chunk.00.jsonl",
        "a.chunk.01.jsonl",
        "a.val.jsonl",
        "a.test.jsonl",
        ".a.chunk.2.jsonl",
    ]
    paths = [write_jsonl(tmp_path / "a" / name, ["x"]) for name in names]
    [files] = find_sources(["a"], SourcesConfig(root_dir=str(tmp_path))).values()
    assert (files.training, files.validation) == (paths[:2], paths[2:3])


def test_all_missing_and_empty_sources_are_reported_at_once(tmp_path):
    (tmp_path / "wiki").mkdir()
    with pytest.raises(UserError, match=r"wiki is empty.*\n.*wikki is missing.*Did you mean wiki"):
        find_sources(["wiki", "wikki"], SourcesConfig(root_dir=str(tmp_path)))


def test_the_index_lies_outside_the_data_and_follows_changes(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["old"])
    documents = opened(path)
    assert list(tmp_path.iterdir()) == [path]
    assert read(write_jsonl(path, ["new", "text"])) == ["new", "text"]
    with pytest.raises(UserError, match="changed while"):
        documents[0]


def test_indexing_in_parallel_gives_the_same_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_BYTES_WORTH_A_PROCESS", 1)
    for n in range(2):
        write_jsonl(tmp_path / f"{n}.jsonl", [f"{n}a", f"{n}b"])
    assert read(tmp_path) == ["0a", "0b", "1a", "1b"]


@pytest.mark.slow
def test_offsets_past_four_gigabytes_do_not_wrap(tmp_path):
    path = tmp_path / "large.jsonl"
    try:
        with path.open("wb") as file:
            for _ in range(4097):
                file.write(b" " * 2**20 + b"\n")
            file.write(b'{"text": "last"}\n')
        assert read(path) == ["last"]
    finally:
        path.unlink()


@pytest.mark.parametrize("source", embedded.SOURCES)
def test_embedded_validation_text_is_held_out(source):
    training, held_out = (set(embedded.texts(source, f"*.{kind}.*")) for kind in ("chunk", "val"))
    assert len(held_out) >= 10
    assert not training & held_out
