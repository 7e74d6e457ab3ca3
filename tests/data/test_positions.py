"""What a checkpoint holds of the data, and how it follows sources that have moved."""

import gzip
import json
import random
import tracemalloc
from dataclasses import asdict

import pytest

import bytelatent as bl
from bytelatent.core.errors import UserError
from bytelatent.data import lanes, long_documents
from bytelatent.data.lane_states import LaneState
from bytelatent.data.position import Position
from tests.data.test_lanes import Ranks, numbered
from tests.helpers import column, debug_config, fit, write_jsonl


@pytest.fixture
def root(tmp_path):
    for source, count in {"a": 60, "b": 40}.items():
        numbered(tmp_path, count, source=source)
    return tmp_path


def test_a_source_goes_on_from_its_place_under_one_new_name_after_another(root, caplog):
    expected = Ranks(root, sources={"a": 1, "b": 1}).rows(24)
    rows, saved, old = [], None, "a"
    for name in ("a", "z", "c", "a"):
        (root / old).rename(root / name)
        job = Ranks(root, 2, saved, sources={name: 1, "b": 1})
        rows, saved, old = rows + job.rows(6), job.state(), name
    assert rows == expected
    assert "The source z holds what a did, and goes on from its place" in caplog.text


def test_sources_that_swap_their_names_keep_their_places(root):
    expected = Ranks(root, sources={"a": 1, "b": 3}).rows(12)
    rows = (before := Ranks(root, sources={"a": 1, "b": 3})).rows(5)
    for old, new in ("ax", "ba", "xb"):
        (root / old).rename(root / new)
    assert rows + Ranks(root, saved=before.state(), sources={"b": 1, "a": 3}).rows(7) == expected


def test_a_copy_beside_its_original_starts_from_its_own_beginning(root):
    (before := Ranks(root)).rows(5)
    (root / "copy").symlink_to("a")
    after = Ranks(root, saved=before.state(), sources={"a": 1, "copy": 1}).loaders[0].statistics()
    assert after["passes/a"] == before.loaders[0].statistics()["passes/a"] > 0
    assert after["passes/copy"] == 0


def test_a_run_needs_no_consent_for_a_converted_source_but_does_for_another(tmp_path):
    def config(name, source, *more):
        settings = [f"data.root_dir={tmp_path}", f"data.sources={{{source}:1}}", "eval=none"]
        return debug_config(tmp_path / name, *settings, "steps=4", "data.load_async=false", *more)

    path = write_jsonl(tmp_path / "x.jsonl", [f"document {n} " * 4 for n in range(400)])
    fit(config("whole", "x.jsonl"))
    fit(config("parts", "x.jsonl", "stop.every_steps=2"))
    (tmp_path / "x.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.rename(tmp_path / "y.jsonl").write_text('{"text": "other"}')
    with pytest.raises(UserError, match=r"data\.sources(.|\n)*accept_changes"):
        bl.Trainer(config("parts", "y.jsonl"))
    fit(config("parts", "x.jsonl.gz"))
    assert column(tmp_path / "parts") == column(tmp_path / "whole")


def as_first_release(saved):
    old = {key: saved[key] for key in ("batches", "rows", "lanes", "next_lane", "contents")}
    states = Position.from_json(saved).lanes
    return old | {f"lane {number}": asdict(state) for number, state in states.items()}


def test_a_state_of_the_first_release_goes_on_or_says_that_a_file_was_misread(root):
    expected = Ranks(root).rows(9)
    rows = (before := Ranks(root)).rows(4)
    saved = as_first_release(before.state())
    (root / "a").rename(root / "moved")
    assert rows + Ranks(root, saved=saved, sources={"moved": 1}).rows(5) == expected
    numbered(root, 59)
    with pytest.raises(UserError, match=r"earlier release .* misread"):
        Ranks(root, saved=saved)
    with pytest.raises(UserError, match=r"has changed[^\n]*$"):
        Ranks(root, saved=before.state())


def test_counters_are_saved_exactly_in_under_nine_bytes_for_a_lane_and_source():
    rng, names, count = random.Random(0), [f"corpora/part_{n}.jsonl" for n in range(1000)], 16
    weights = {name: rng.uniform(0.1, 10) for name in names[1:]}  # The first has left the mix.
    shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    states = {}
    for lane in range(count):
        lengths = {name: [rng.randrange(9000) for _ in range(rng.randrange(30))] for name in names}
        states[lane] = LaneState(
            cursors={name: lane + count * len(lengths[name]) for name in names},
            tokens={name: sum(lengths[name]) for name in names},
            shares=shares,
            clocks={
                name: sum(length / share for length in (rng.randrange(1024), *lengths[name]))
                for name, share in shares.items()
            },
            open_document=[names[3], 7, 11],
        )
    position = Position(9, 9 * count, dict.fromkeys(names, [5, "f"]), states)  # noqa: RUF024
    saved = json.loads(json.dumps(position.to_json(count)))
    assert Position.from_json(saved) == position
    assert len(json.dumps(saved["lane 0"], indent=2)) < 9 * len(names)


def test_documents_that_lie_on_the_disk_give_the_same_rows(root, monkeypatch):
    expected = Ranks(root, sources={"a": 1, "b": 1}).rows(30)
    for module in (lanes, long_documents):
        monkeypatch.setattr(module, "BLOCK_TOKENS", 7)
    rows = (before := Ranks(root, sources={"a": 1, "b": 1})).rows(13)
    assert rows + Ranks(root, 3, before.state(), sources={"a": 1, "b": 1}).rows(17) == expected


@pytest.mark.parametrize("documents", [1, 64])
def test_memory_does_not_grow_as_lanes_times_the_longest_document(documents, tmp_path):
    write_jsonl(tmp_path / "a/a.jsonl", [f"{n} word " * 40_000 for n in range(documents)])
    job = Ranks(tmp_path, global_batch_size=64)
    tracemalloc.start()
    try:
        job.rows(2)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000  # A document's tokens take 1.2 MB.
    finally:
        tracemalloc.stop()
