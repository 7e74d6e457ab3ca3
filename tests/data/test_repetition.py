import re

import pytest

import bytelatent as bl
from bytelatent.run.posttrain.preview import preview
from bytelatent.run.preflight import preflight
from tests.helpers import column, debug_config, write_jsonl
from tests.posttrain.runs import source, tiny


def announced(text):
    found = re.findall(
        r"The source (\S+) will be read about ([\d.,]+) times", " ".join(text.split())
    )
    return {name: float(times.replace(",", "")) for name, times in found}


@pytest.mark.parametrize(
    "settings",
    [
        "data.sources={few:1,many:1}",
        "data.sources={many:1} data.sources_after={5:{few:3,many:1}}",
        "data.sources={few:1,many:1} data.tokenizer={name:tiktoken,path:'embedded://bpe-512'}",
    ],
)
def test_the_passes_announced_before_a_run_are_those_that_it_makes(settings, tmp_path, capsys):
    write_jsonl(tmp_path / "few/a.jsonl", [f"short text {n}" for n in range(20)])
    write_jsonl(tmp_path / "many/a.jsonl", [f"other words {n}" for n in range(5000)])
    common = f"data.root_dir={tmp_path} data.load_async=false eval=none data.seq_len=512 steps=10"
    common += " model.n_layers=1 model.max_seqlen=512 logging.freq=1"
    with bl.Trainer(debug_config(tmp_path / "run", *f"{common} {settings}".split())) as trainer:
        warned = announced(capsys.readouterr().out)
        trainer.fit()
    assert warned == {"few": pytest.approx(column(tmp_path / "run", "passes/few")[-1], rel=0.15)}


@pytest.mark.parametrize(
    ("weights", "length", "expected"),
    [
        ((1, 1), "epochs=2", {"few.jsonl": 40}),
        ((1, 20), "epochs=3", {}),
        ((1, 20), "epochs=null steps=105", {"few.jsonl": 4, "many.jsonl": 4}),
    ],
)
def test_examples_that_repeat_unasked_are_announced(weights, length, expected, tmp_path, caplog):
    preflight(mixed(tmp_path, weights, length), ranks=1)
    assert announced(caplog.text) == expected


def test_the_preview_announces_what_repeats_within_an_epoch(tmp_path, capsys):
    preview(mixed(tmp_path, (1, 1), ""), 1)
    assert announced(capsys.readouterr().out) == {"few.jsonl": 20}


def mixed(folder, weights, settings):
    for name, count in {"few.jsonl": 5, "many.jsonl": 100}.items():
        source(folder, [{"prompt": f"{n:02}", "completion": "a"} for n in range(count)], name)
    settings += " data.sources={{few.jsonl:{},many.jsonl:{}}}".format(*weights)
    settings += f" data.root_dir={folder} data.tokenizer.name=bytes data.packing=false"
    return tiny("sft", folder / "run", f"{settings} data.batch_size=4 data.global_batch_size=4")
