"""The order of post-training's rows, whatever becomes of their files and of the cache."""

import json
import shutil
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bytelatent.core.errors import UserError
from bytelatent.data.examples.loader import Cursor
from bytelatent.data.examples.packing import Packing
from bytelatent.data.examples.resuming import continued
from bytelatent.run.preflight import preflight
from tests.helpers import column, fit
from tests.posttrain.runs import source, tiny

SMALL = "model.dim=32 model.n_layers=1 data.tokenizer.name=bytes data.seq_len=64"


def best_fit(lengths, room):
    """One example at a time, longest first. Among rows with equal gaps, the last filled wins."""
    rows, latest_first, placed = [], [], Counter()
    for length in sorted(lengths, reverse=True):
        gaps = [room - sum(each for each, _ in row) for row in latest_first]
        if fitting := [gap for gap in gaps if gap >= length]:
            row = latest_first.pop(gaps.index(min(fitting)))
        else:
            rows.append(row := [])
        row.append((length, placed[length]))
        placed[length] += 1
        latest_first.insert(0, row)
    return rows


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(1, 24), st.integers(1, 20), min_size=1, max_size=8))
def test_packing_by_ranges_of_rows_is_best_fit(counts):
    packing = Packing(counts, room=24)
    assert [packing[row] for row in range(packing.rows)] == best_fit(Counter(counts).elements(), 24)


@pytest.fixture
def config(tmp_path):
    for name, count in {"a": 30, "b": 12}.items():
        records = [{"prompt": f"{name}{n}", "completion": "x" * (n % 7 + 1)} for n in range(count)]
        source(tmp_path, records, f"{name}.jsonl")

    def of(mix, more="", run="run"):
        settings = f"{SMALL} data.root_dir={tmp_path} data.sources={{{mix}}} {more}"
        return tiny("sft", tmp_path / run, f"{settings} epochs=null steps=4")

    return of


def plan_of(config):
    return preflight(config, ranks=1).plan


def rows_of(plan):
    return [[each.cells.tobytes() for each in plan.examples_of(row)] for row in range(20)]


def test_the_order_of_examples_is_that_of_the_first_release(config):
    packed = plan_of(config("a.jsonl:1,b.jsonl:2", "data.packing=true"))
    single = plan_of(config("a.jsonl:1,b.jsonl:2", "data.packing=false"))
    assert (len(packed), len(single)) == (11, 97)
    row = " ".join(f"{name[0]}{number}" for name, number in packed.keys_of(20))
    assert row == "b2 b9 b2 b9 b2 b9 b2 a8 a14 a21 a1"
    keys = [key for row in range(5) for key in single.keys_of(row)]
    assert " ".join(f"{name[0]}{number}" for name, number in keys) == "b8 a27 b8 a15 b5"


@pytest.mark.parametrize("packing", [True, False])
def test_the_cost_of_a_plan_does_not_follow_the_ratio_of_weights(packing, config):
    plan = plan_of(config("a.jsonl:1000000,b.jsonl:1", f"data.packing={packing}"))
    tracemalloc.start()
    try:
        assert len(rows_of(plan.with_first_names({}))) == 20
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert plan.examples > 10_000_000


def test_weights_too_far_apart_to_count_are_refused(config):
    with pytest.raises(UserError, match="Bring them closer together"):
        plan_of(config("a.jsonl:1e30,b.jsonl:1"))


def test_a_run_goes_on_with_a_source_that_was_renamed_twice(config, tmp_path):
    fit(config("a.jsonl:1,b.jsonl:2", run="whole"))
    for old, new, steps in [("a", "a", 1), ("a", "z", 2), ("z", "c", 4)]:
        (tmp_path / f"{old}.jsonl").rename(tmp_path / f"{new}.jsonl")
        fit(config(f"{new}.jsonl:1,b.jsonl:2", f"stop.every_steps={steps}"))
    assert column(tmp_path / "run") == column(tmp_path / "whole")
    passes = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert passes["passes/c.jsonl"] == column(tmp_path / "whole", "passes/a.jsonl")[-1]


def test_a_state_of_the_first_release_follows_a_new_name_or_says_what_was_misread(config, tmp_path):
    before = plan_of(config("a.jsonl:1,b.jsonl:2"))
    expected, state = rows_of(before), Cursor(before, None).state()
    saved = {key: state[key] for key in ("rows", "examples", "fingerprint", "rows_per_epoch")}
    (tmp_path / "a.jsonl").rename(tmp_path / "z.jsonl")
    after = plan_of(config("z.jsonl:1,b.jsonl:2"))
    after, renamed = continued(after, saved, ["a.jsonl", "b.jsonl"], ["z.jsonl", "b.jsonl"])
    assert renamed == {"a.jsonl": "z.jsonl"}
    assert rows_of(Cursor(after, saved).plan) == expected
    with pytest.raises(UserError, match=r"earlier release .* misread"):
        Cursor(plan_of(config("b.jsonl:1")), saved)


def test_a_dpo_run_in_bf16_resumes_bit_for_bit_without_its_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BYTELATENT_CACHE", str(tmp_path / "cache"))
    pairs = [
        {"prompt": "Count: ", "chosen": "one two " * n, "rejected": "no " * n} for n in range(1, 25)
    ]
    settings = f"{source(tmp_path, pairs)} distributed.model_dtype=bf16 data.tokenizer.name=bytes"
    settings += " data.seq_len=320 steps=9"
    for run, stop in [("whole", "null"), ("parts", 5), ("parts", "null")]:
        fit(tiny("dpo", tmp_path / run, f"{settings} stop.every_steps={stop}"))
        shutil.rmtree(tmp_path / "cache")
    assert column(tmp_path / "parts") == column(tmp_path / "whole")
