import gzip
import json

import pytest

from bytelatent.core.errors import UserError
from bytelatent.data import embedded, sources
from bytelatent.data.config import DataConfig
from bytelatent.data.jsonl import JsonlFile
from bytelatent.data.sources import find_sources, open_documents
from tests.helpers import write_jsonl

TEXTS = ["one", "twö\u2028lines\n", "three"]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()


def read(*paths):
    documents = open_documents("source", paths)
    return [documents[number] for number in range(len(documents))]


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
        (CLEAN + b'{"body": "x"}', r"line 4: neither 'text' nor 'content'.*body"),
        (CLEAN + b'{"text": 3}', "line 4: neither"),
        (CLEAN + b'["x"]', "line 4: this is not a JSON object"),
        (CLEAN + b'{"text": "\xe9"}', "line 4: this is not UTF-8"),
        (gzip.compress(CLEAN), "line 1: this is not UTF-8"),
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
    [files] = find_sources(DataConfig(root_dir=str(tmp_path), sources={"a": 1, "off": 0})).values()
    assert (files.training, files.validation) == (paths[:2], paths[2:3])


def test_all_missing_and_empty_sources_are_reported_at_once(tmp_path):
    (tmp_path / "wiki").mkdir()
    with pytest.raises(UserError, match=r"wiki is empty.*\n.*wikki is missing.*Did you mean wiki"):
        find_sources(DataConfig(root_dir=str(tmp_path), sources={"wiki": 1, "wikki": 1}))


def test_the_index_lies_outside_the_data_and_follows_changes(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["old"])
    opened = open_documents("a", [path])
    assert list(tmp_path.iterdir()) == [path]
    assert read(write_jsonl(path, ["new", "text"])) == ["new", "text"]
    with pytest.raises(UserError, match="changed while"):
        opened[0]


def test_indexing_in_parallel_gives_the_same_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_BYTES_WORTH_A_PROCESS", 1)
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", [f"{n}a", f"{n}b"]) for n in range(2)]
    assert read(*paths) == ["0a", "0b", "1a", "1b"]


@pytest.mark.slow
def test_offsets_past_four_gigabytes_do_not_wrap(tmp_path):
    path = tmp_path / "large.jsonl"
    try:
        with path.open("wb") as file:
            for _ in range(4097):
                file.write(b" " * 2**20 + b"\n")
            file.write(b'{"text": "last"}\n')
        assert JsonlFile(path)[0] == "last"
    finally:
        path.unlink()


@pytest.mark.parametrize("source", embedded.SOURCES)
def test_embedded_validation_text_is_held_out(source):
    training, held_out = (set(embedded.texts(source, f"*.{kind}.*")) for kind in ("chunk", "val"))
    assert len(held_out) >= 10
    assert not training & held_out
