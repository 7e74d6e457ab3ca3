"""The cache may go at any time. A source's files may not change under a run."""

import errno
import gzip
import os
import shutil
from pathlib import Path

import pytest

from bytelatent.core.errors import UserError
from bytelatent.data import embedded
from bytelatent.data.formats.megatron import write_pair
from tests.data.test_sources import CLEAN, TEXTS, opened, read
from tests.helpers import write_jsonl


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BYTELATENT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["a.jsonl", "a.jsonl.gz"])
def path(request, tmp_path):
    content = gzip.compress(CLEAN) if request.param.endswith("gz") else CLEAN
    (tmp_path / request.param).write_bytes(content)
    return tmp_path / request.param


@pytest.mark.parametrize("loss", ["all", "spans", "texts", "json", "the end of spans"])
def test_what_the_cache_loses_is_made_again(loss, path, cache):
    def lose():
        if loss == "all":
            shutil.rmtree(cache)
        for file in cache.glob(f"indexes/*/entry.{loss.split()[-1]}"):
            os.truncate(file, 8) if "end" in loss else file.unlink()

    documents = opened(path)
    lose()
    assert [documents[number] for number in range(3)] == TEXTS
    lose()
    assert read(path) == TEXTS


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_file_that_changes_or_goes_under_a_run_is_an_error(has_cache, path, cache):
    documents = opened(path)
    if not has_cache:
        shutil.rmtree(cache)
    write_jsonl(path, ["new", "text", "here"])
    with pytest.raises(UserError, match=f"{path} changed while it was being read"):
        documents[1]
    path.unlink()
    with pytest.raises(UserError, match=f"Cannot read {path} any more"):
        documents[1]


@pytest.mark.parametrize("name", ["t.bin", "t.idx"])
@pytest.mark.parametrize("kept", [1, 0])
def test_a_megatron_pair_that_is_overwritten_or_cut_is_an_error(name, kept, tmp_path):
    write_pair(tmp_path / "t.idx", [[5] * 64] * 4096, 260)
    os.utime(tmp_path / name, (0, 0))  # A file system's clock may tick too slowly for a test.
    documents = opened(tmp_path / "t.idx")
    assert documents[4000].tolist() == [5] * 64
    (tmp_path / name).write_bytes(b"\x09" * (tmp_path / name).stat().st_size * kept)
    with pytest.raises(UserError, match=f"{name} changed while it was being read"):
        documents[4000]


def test_other_contents_with_the_same_size_and_time_get_their_own_index(tmp_path):
    for texts in (["a", "bcd"], ["abc", "d"]):
        os.utime(path := write_jsonl(tmp_path / "a.jsonl", texts), (0, 0))
        assert read(path) == texts


def test_building_an_entry_lists_no_folder_but_its_own(path, cache, monkeypatch):
    listed = []
    for name in ("scandir", "listdir"):
        lister = getattr(os, name)
        monkeypatch.setattr(os, name, lambda at, lister=lister: listed.append(at) or lister(at))
    opened(path)
    assert {Path(folder).parent for folder in listed} == {cache / "indexes"}


def test_a_full_cache_is_named_and_keeps_no_half_of_an_entry(path, cache, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    for fill in (lambda: opened(path), embedded.corpus):
        with pytest.raises(UserError, match=f"{cache}.*No space left.*BYTELATENT_CACHE"):
            fill()
    assert {file.suffix for file in cache.rglob("*") if file.is_file()} <= {".lock"}
