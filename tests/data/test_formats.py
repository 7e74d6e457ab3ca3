"""Files as Windows, spreadsheets and people save them, and the limits on a record."""

import gzip
import json
import tracemalloc

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from bytelatent.core.errors import UserError
from bytelatent.data.formats import json_values, streams
from bytelatent.data.formats.reading import read_all_fields
from bytelatent.data.formats.streams import MAX_NESTING
from tests.data.test_sources import CLEAN, TEXTS, as_csv, read

LINE_ENDS = ["\n", "\r\n", "\r"]


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize("end", LINE_ENDS)
@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("line", ["one", "two", "three"]),
        ("paragraph", ["one\ntwo", "three"]),
        ("file", ["one\ntwo\n\nthree"]),
    ],
)
def test_text_is_cut_at_any_line_end(unit, expected, end, saved):
    path = saved("a.txt", "one\ntwo\n\nthree\n".replace("\n", end))
    assert read(path, text_unit=unit) == expected


@pytest.mark.parametrize("end", LINE_ENDS)
def test_records_end_at_any_line_end(end, saved):
    table = as_csv().decode().replace("\r\n", "\n")
    array = json.dumps([{"text": text} for text in TEXTS], indent=1)
    for name, content in {"a.jsonl": CLEAN.decode(), "a.csv": table, "a.json": array}.items():
        assert read(saved(name, content.replace("\n", end))) == TEXTS


def test_a_carriage_return_within_a_whole_file_stays(saved):
    assert read(saved("log.txt", "10%\r20%\ndone\n")) == ["10%\r20%\ndone"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text("ab \r\n", max_size=40), st.integers(2, 9))
def test_lines_do_not_depend_on_where_blocks_end(tmp_path_factory, text, block_bytes):
    path = tmp_path_factory.getbasetemp() / "blocks.txt"
    path.write_bytes(content := text.encode())
    with pytest.MonkeyPatch.context() as patch, path.open("rb") as file:
        patch.setattr(streams, "_BUFFER_BYTES", block_bytes)
        found = list(streams.lines(file, limit=6))
    lines = content.splitlines(keepends=True)
    assert [line for _, _, line in found] == [line if len(line) <= 6 else None for line in lines]
    assert [offset for _, offset, _ in found] == [
        sum(map(len, lines[:n])) for n in range(len(lines))
    ]


@pytest.mark.parametrize("indent", [0, 2, "\t"])
@pytest.mark.parametrize("end", LINE_ENDS)
def test_json_objects_may_span_lines(indent, end, saved):
    chat = {"messages": [{"role": "user", "content": "Hi }\\"}, {"role": "assistant"}]}
    one = json.dumps(chat, indent=indent).replace("\n", end)
    assert list(read_all_fields(saved("one.json", one))) == [chat]
    assert list(read_all_fields(saved("several.jsonl", f"{one}{end}{one}{one}"))) == [chat] * 3


def test_a_long_object_is_measured_past_brackets_and_quotes_in_its_strings(saved, monkeypatch):
    monkeypatch.setattr(json_values, "_PIECE_BYTES", 7)
    monkeypatch.setattr(json_values, "_SCANNED_BYTES", 3)
    records = [{"text": '}]\\"é\\' * count, "more": [[count]]} for count in range(1, 12)]
    assert (
        list(read_all_fields(saved("a.json", json.dumps(records, ensure_ascii=False)))) == records
    )


def test_a_first_line_that_is_cut_short_is_one_bad_record(saved):
    assert read(saved("a.jsonl", b'{"text": "cut",\n' + CLEAN), max_bad_records=1) == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\nid;text\n1;one, 1\n2;two\n",
        '\ufeff"sep=|"\r\nid|text\r\n1|one, 1\r\n2|two\r\n',
        'id, text\n1, "one, 1"\n2, two\n',
        '\n,,\nid,text,\n1,"one, 1",\n,,\n2,two,\n',
    ],
)
def test_a_table_is_read_in_the_dialect_of_its_header(content, saved):
    assert read(saved("a.csv", content)) == ["one, 1", "two"]


@pytest.mark.parametrize("second", ["id,text", '\ufeff"id","text"', "ID,Text"])
def test_the_header_of_a_joined_file_is_skipped_and_counted(second, saved, caplog):
    assert read(saved("a.csv", f"id,text\n1,one\n{second}\n2,two\n")) == ["one", "two"]
    assert "skipping 1 repeated header(s)" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("My export\nid,text\n1,one\n", "line 1 was taken as the header: 'My export'"),
        ("My export,\nid,text\n1,one\n", "line 1 was taken as the header: 'My export,'"),
        ("Text,Text\na,b\n", "column text twice"),
        ("text, TEXT\na,b\n", "column text twice"),
        ("id,text\n1,one\ntext,id\ntwo,2\n", "line 3 is a second header"),
    ],
)
def test_a_header_that_misleads_is_named_as_the_cause(content, message, saved):
    for reader in (read, lambda path: list(read_all_fields(path))):
        with pytest.raises(UserError, match=message) as error:
            reader(saved("a.csv", content))
        assert "max_bad_records" not in str(error.value)


def test_a_column_may_be_there_twice_if_it_is_not_read(saved, tmp_path):
    assert read(saved("a.csv", "note,note,text\na,b,one\n")) == ["one"]
    table = pyarrow.table([["one"], ["a"], ["b"]], names=["text", "note", "note"])
    feather.write_feather(table, tmp_path / "a.arrow")
    assert read(tmp_path / "a.arrow") == ["one"]
    with pytest.raises(UserError, match="column note twice"):
        list(read_all_fields(tmp_path / "a.arrow"))


def nested(levels):
    """A record of so many levels, counting itself."""
    return '{"text": "a", "deep": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


@pytest.mark.parametrize("around", ["{}\n", "[{}]"])
def test_a_record_may_nest_as_deeply_as_stated_and_no_deeper(around, saved):
    assert read(saved("a.json", around.format(nested(MAX_NESTING)))) == ["a"]
    for levels in (MAX_NESTING + 1, 1100, 1_000_000):
        with pytest.raises(UserError, match=f"line 1: the record nests more than {MAX_NESTING}"):
            read(saved(f"{levels}.json", around.format(nested(levels))))


@pytest.mark.parametrize(
    ("name", "opening", "filling", "unit"),
    [
        ("a.json", '[{"text": [', "[],", "file"),
        ("a.json", '{\n"text": [', "[],\n", "file"),
        ("a.csv", 'text\n"', "x\n", "file"),
        ("a.csv", "text\n", '"\n",', "file"),
        ("a.txt", "", "x\n", "paragraph"),
        ("a.txt", "", "x\r", "file"),
    ],
)
def test_a_record_of_many_small_parts_is_refused_early(name, opening, filling, unit, saved):
    content = (opening + filling * (100_000_000 // len(filling))).encode()
    path = saved(f"{name}.gz", gzip.compress(content, compresslevel=1))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"line \d: the record is larger than 0.1 MB"):
            read(path, max_record_mb=0.1, text_unit=unit)
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()


def test_a_table_whose_rows_compress_to_nothing_is_refused_by_their_size(tmp_path):
    parquet.write_table(pyarrow.table({"text": [[0] * 2_000_000]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="larger than 1 MB"):
        read(tmp_path / "a.parquet", max_record_mb=1)
