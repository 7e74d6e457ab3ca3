import errno
import gzip
import json
import os
import shutil
import subprocess
from contextlib import suppress

import psutil
import pytest
from scipy.stats import spearmanr

import bytelatent as bl
from bytelatent.commands.preparing import prepare
from bytelatent.config.commands import load_prepare_command
from bytelatent.data.discovery import SUMMARY
from bytelatent.preparation import litter
from bytelatent.preparation.inputs import name_of
from bytelatent.preparation.source import SourceJob
from bytelatent.system.files import read_rows
from tests.helpers import (
    ROOT,
    column,
    command,
    debug_config,
    digest,
    fit,
    run_app,
    wait_until,
    write_jsonl,
)

TEXTS = [f"{n} is a naïve number. " * (n % 7 + 1) for n in range(2000)]


@pytest.fixture
def raw(tmp_path):
    write_jsonl(tmp_path / "web/a.jsonl", TEXTS[:1500])
    records = json.dumps([{"content": text} for text in TEXTS[1500:]])
    (tmp_path / "web/b.json.gz").write_bytes(gzip.compress(records.encode()))
    for stray in (".cache/old.jsonl", "x.val.jsonl", "y.tmp.jsonl"):
        write_jsonl(tmp_path / "web" / stray, ["not for training"])
    return tmp_path / "web"


def arguments(source, root, *overrides):
    return [f"sources=['{source}']", f"root_dir={root}", "shards=3", *overrides]


def run(source, root, *overrides):
    prepare(load_prepare_command(arguments(source, root, *overrides)))
    return {path.name: path.read_bytes() for path in sorted(root.glob("[!.]*/[!.]*"))}


def test_every_document_lands_once_in_shuffled_shards_or_in_validation(raw, tmp_path, capsys):
    files = run(raw, tmp_path / "out")
    assert list(files) == [*(f"web.chunk.0{n}.jsonl" for n in range(3)), "web.val.jsonl"]
    parts = [[row["text"] for row in read_rows(tmp_path / "out/web" / name)] for name in files]
    texts = [text for part in parts for text in part]
    assert (sorted(texts), len(parts[-1])) == (sorted(TEXTS), 100)
    assert abs(spearmanr(range(2000), list(map(TEXTS.index, texts))).statistic) < 0.1
    size = len("".join(TEXTS).encode())
    assert f"web 1,900 100 {size:,} {size + 4000:,} bytes" in " ".join(
        capsys.readouterr().out.split()
    )
    assert not list(tmp_path.glob("out/.prepare/**/*.jsonl"))


def test_only_the_seed_decides_the_result_not_memory_processes_or_where_the_files_are(
    raw, tmp_path
):
    expected = run(raw, tmp_path / "1")
    assert run(raw, tmp_path / "2", "buffer_mb=0.01", "processes=2") == expected
    assert run(f"file://{raw}/*", tmp_path / "3") == expected
    assert run(raw, tmp_path / "4", "seed=1") != expected


def test_a_finished_source_is_left_alone_and_never_overwritten(raw, tmp_path):
    expected, before = run(raw, tmp_path / "out"), digest(tmp_path / "out/web")
    run(raw, tmp_path / "out")
    with pytest.raises(bl.UserError, match="was not prepared from these files"):
        run(raw, tmp_path / "out", "seed=1")
    assert digest(tmp_path / "out/web") == before
    with pytest.raises(bl.UserError, match="would lie in its own source"):
        run(raw, tmp_path)
    (tmp_path / "out/web/web.val.jsonl").unlink()
    with pytest.raises(bl.UserError, match=r"web\.val\.jsonl has changed"):
        run(raw, tmp_path / "out")
    shutil.rmtree(tmp_path / "out/web")
    assert run(raw, tmp_path / "out") == expected


def test_a_killed_preparation_goes_on_to_the_same_result(raw, tmp_path):
    settings = ["shards=100", "buffer_mb=0.005", "processes=2"]
    line = command("prepare", *arguments(raw, tmp_path / "out", *settings))
    for sign in ("piles/0/3.keys", "shards/*/9.json"):
        process = psutil.Popen(line, cwd=ROOT, stdout=subprocess.DEVNULL)
        wait_until(lambda sign=sign: list(tmp_path.glob(f"out/.prepare/*/{sign}")), pause=0)
        for each in [*process.children(), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        assert not (tmp_path / "out/web").exists()
    first = next(tmp_path.glob("out/.prepare/*/shards/*/9/*")).stat().st_mtime_ns
    assert run(raw, tmp_path / "out", "shards=100") == run(raw, tmp_path / "whole", "shards=100")
    assert (tmp_path / "out/web/web.chunk.08.jsonl").stat().st_mtime_ns == first


def test_megatron_shards_with_a_new_tokenizer_train_as_the_text_does(raw, tmp_path):
    tokenizer = f"new_tokenizer={{path:{tmp_path}/t.tiktoken,ranks:300}}"
    output = run_app(
        "prepare", *arguments(raw, tmp_path / "ids", tokenizer, "format=megatron")
    ).stdout
    assert len((tmp_path / "t.tiktoken").read_text().splitlines()) == 300
    assert "about" not in output
    run(raw, tmp_path / "text")
    for kind in ("ids", "text"):
        settings = [f"data.root_dir={tmp_path / kind}", "data.sources={web:1}", "steps=2"]
        settings += [f"data.tokenizer={{name:tiktoken,path:{tmp_path}/t.tiktoken}}"]
        fit(debug_config(tmp_path / f"run of {kind}", *settings))
    assert column(tmp_path / "run of ids") == column(tmp_path / "run of text")
    assert bl.Run(tmp_path / "run of ids").evals.equals(bl.Run(tmp_path / "run of text").evals)

    def fetch(origin, name):
        prepare(
            load_prepare_command(
                [f"new_tokenizer.path={tmp_path / name}", f"new_tokenizer.fetch={origin}"]
            )
        )

    fetch(f"file://{tmp_path}/t.tiktoken", "copy")
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "t.tiktoken").read_bytes()
    with pytest.raises(bl.UserError, match="is not a tiktoken file"):
        fetch(f"file://{raw}/a.jsonl", "wrong")


def test_a_bad_record_stops_it_with_its_line_or_is_counted(raw, tmp_path, capsys):
    (raw / "c.jsonl").write_text('{"text": "fine"}\n{broken\n')
    with pytest.raises(bl.UserError, match=r"web/c\.jsonl, line 2"):
        run(f"file://{raw}", tmp_path / "out")
    run(raw, tmp_path / "out", "max_bad_records=1")
    assert "0 empty and 1 bad record(s)" in capsys.readouterr().out


@pytest.mark.parametrize("failure", ["a bad record", "no text", "a full disk", "a wrong tokenizer"])
def test_a_failed_preparation_leaves_nothing_behind(failure, raw, tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source, settings = raw, []
    if failure == "a bad record":
        (raw / "c.jsonl").write_text("{broken\n")
    elif failure == "no text":
        source = write_jsonl(tmp_path / "empty.jsonl", [""])
    elif failure == "a full disk":
        monkeypatch.setattr(os, "fsync", no_room)
    else:
        settings = [f"new_tokenizer.path={tmp_path}/new/tokenizers/t.tiktoken"]
        settings += [f"new_tokenizer.fetch=file://{raw}/a.jsonl"]
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(bl.UserError):
        run(source, tmp_path / "new/out", *settings)
    assert sorted(tmp_path.rglob("*")) == before


def test_much_finished_work_outlasts_a_failure_and_is_named(raw, tmp_path, monkeypatch):
    monkeypatch.setattr(litter, "_BYTES_WORTH_KEEPING", 1000)
    monkeypatch.setattr("bytelatent.preparation.source._TASK_FILES", 1)
    (raw / "c.jsonl").write_text("{broken\n")
    with pytest.raises(bl.UserError, match=r"\.prepare/web-\w+ keeps .* finished work"):
        run(raw, tmp_path / "out")
    [pile] = tmp_path.glob("out/.prepare/*/piles/0/*.keys")
    written = pile.stat().st_mtime_ns
    monkeypatch.setattr(SourceJob, "clean_up", lambda _: None)
    run(raw, tmp_path / "out", "max_bad_records=1")
    assert pile.stat().st_mtime_ns == written


@pytest.mark.parametrize("name", ["web", "web/notes.txt", f"web/{SUMMARY}", "dangling link"])
def test_what_it_did_not_write_is_never_replaced(name, raw, tmp_path):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    if name == "dangling link":
        (tmp_path / "out/web").symlink_to("elsewhere")
    else:
        path.write_text("{}")
    before = sorted(tmp_path.rglob("*")), digest(tmp_path)
    with pytest.raises(bl.UserError, match="out/web"):
        run(raw, tmp_path / "out")
    assert (sorted(tmp_path.rglob("*")), digest(tmp_path)) == before


def test_sources_are_named_as_the_experiments_expect():
    assert [name_of("dclm")] == list(bl.load_config(["+experiment=large_lm"]).data.sources)
    sources = ["hf://datasets/org/books/data/*.parquet", "texts/a.b.JSONL.gz", "texts/"]
    assert list(map(name_of, sources)) == ["books", "a.b", "texts"]


@pytest.mark.slurm
def test_a_job_array_shares_the_work_and_gives_the_same_result(raw, tmp_path):
    array = ["launcher=slurm", "launcher.nodes=3", "launcher.cpus_per_gpu=2", "shards=60"]
    output = run_app("prepare", *arguments(raw, tmp_path / "out", *array)).stdout
    assert output.count("Submitted job") == 3
    wait_until(lambda: not subprocess.check_output(["squeue", "--noheader"]), pause=0.5)
    logs = [path.read_text() for path in tmp_path.glob("out/.prepare/logs/*.out")]
    assert ["1,900" in log for log in logs] == [True] * 3
    assert sum(log.count("web, writing") for log in logs) == 61
    assert run(raw, tmp_path / "out", "shards=60") == run(raw, tmp_path / "here", "shards=60")


def test_repeated_headers_are_reported_and_stored_where_the_first_release_ignores_them(
    tmp_path, capsys
):
    (tmp_path / "joined.csv").write_text("id,text\n1,one\n2,two\nid,text\n3,three\n4,four\n")
    run(tmp_path / "joined.csv", tmp_path / "out", "shards=1")
    assert "1 repeated header(s)" in capsys.readouterr().out
    summary = json.loads((tmp_path / "out/joined" / SUMMARY).read_text())
    assert summary["skipped"] == {"empty": 0, "bad": 0, "examples": []}
