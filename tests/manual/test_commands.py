"""Runs the commands that the manual shows, page by page and in order, shrunk to this machine."""

import io
import json
import re
import runpy
import shlex
import shutil
import sys

import pandas
import pytest

import bytelatent as bl
from bytelatent.config.commands import load_prepare_command
from bytelatent.data import embedded
from tests.helpers import ROOT, run_app, write_jsonl
from tests.manual.test_pages import PAGES

pytestmark = pytest.mark.slow
HUB_MODEL = re.compile(r"(?<==)(HuggingFaceTB|Qwen|openai-community)/\S+")
ELSEWHERE = re.compile(r"launcher(=|\.(nodes|compute|environment|inputs))")
SHRINKING = ["+scale=tiny", "steps=2", "eval.harness.tasks=[]", "async_eval_gpus=null"]
LINGUA = (
    "name: llama\nsteps: 100\nmodel: {dim: 4096, n_layers: 32, n_heads: 32}\n"
    "data: {root_dir: data, sources: {web: 1.0}, batch_size: 2, seq_len: 4096, "
    "tokenizer: {name: tiktoken, path: tokenizer.model}}\n"
)
MEGATRON = """
torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 2 --hidden-size 64 --num-experts 8 \\
    --num-attention-heads 4 --seq-length 128 --max-position-embeddings 128 --disable-bias-linear \\
    --micro-batch-size 1 --global-batch-size 8 --train-iters 100 --lr 1e-4 --swiglu \\
    --save $1 --tokenizer-type Llama2Tokenizer --tokenizer-model $2 --data-path $3
"""


def blocks_of(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.M | re.S)


def commands_of(page):
    """Each as its ranks, its app and its arguments."""
    lines = "".join(blocks_of(page, "bash|console")).replace("\\\n", " ").splitlines()
    for words in (shlex.split(line, comments=True) for line in lines if "-m apps." in line):
        app = next(word for word in words if word.startswith("apps."))
        yield 2 * ("torchrun" in words), app[5:], words[words.index(app) + 1 :]


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    """All that the pages take for granted, with a tiny chat model in place of the hub's."""
    home = tmp_path_factory.mktemp("home")
    texts = [text[:600] for text in embedded.texts("python_docs", "*.chunk.*")]
    write_jsonl(home / "my_texts/a.jsonl", texts)
    (home / "my_text.txt").write_text("\n\n".join(texts))
    (home / "unseen.txt").write_text("def f(x):\n    return x\n\nOnce upon a time")
    pandas.DataFrame({"text": texts}).to_parquet(home / "more.parquet")
    turns = [
        [{"role": "user", "content": t[:9]}, {"role": "assistant", "content": t[9:19]}]
        for t in texts
    ]
    (home / "chats.jsonl").write_text("\n".join(json.dumps({"messages": t}) for t in turns))
    pairs = ({"prompt": text[:9], "chosen": "yes", "rejected": "no"} for text in texts)
    (home / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    shutil.copytree(ROOT / "examples", home / "examples")
    (home / "prompts.txt").write_text("def f(\nOnce upon\n")
    (home / "my_run.yaml").write_text("defaults: [debug, _self_]\n")
    (home / "llama_7B.yaml").write_text(LINGUA)
    (home / "examples/mixtral").mkdir()
    (home / "examples/mixtral/train_mixtral_8x7b_distributed.sh").write_text(MEGATRON)
    for name, settings in [("hub", "+experiment=sft"), ("runs/quickstart", "")]:
        overrides = [*settings.split(), *SHRINKING, f"dump_dir={home / name}"]
        bl.Trainer(bl.load_config(overrides)).fit()
    for name in ("first_model", "big", "large_lm", "a", "b"):
        shutil.copytree(home / "runs/quickstart", home / "runs" / name)
    return home


def shrunk(app, arguments):
    arguments = [HUB_MODEL.sub("hub", each) for each in arguments if not ELSEWHERE.match(each)]
    arguments = [re.sub(r"(_size|_per_node)=8$", r"\1=2", each) for each in arguments]
    arguments = [each for each in arguments if each != "emulate=true"]  # tests/emulated has that
    if app == "eval":  # whose tasks would be fetched
        arguments = [re.sub(r"\[piqa.*]", "[python_docs_next_word]", each) for each in arguments]
        arguments = [each.replace("=commonsense", "=embedded") for each in arguments]
        return [*arguments, "eval.harness.limit=2", "eval.validation.max_steps=2"]
    if app != "train" or "--help" in arguments:
        return arguments
    arguments = [each for each in arguments if not each.startswith(("epochs=", "steps="))]
    given = dict(each.partition("=")[::2] for each in arguments)
    name = given.get("+experiment", "quickstart").removesuffix(".yaml")
    keeps_name = "+scale" in given or "name" in given
    return [
        *SHRINKING,
        *[f"name=own/{name}" if name == "large_lm" else f"name={name}"] * (not keeps_name),
        *arguments,
    ]


def run_here(app, arguments, monkeypatch):
    """As `python -m` would, without importing torch again."""
    monkeypatch.setattr(sys, "argv", [app, *arguments])
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    try:
        runpy.run_module(f"apps.{app}", run_name="__main__")
    except SystemExit as end:
        assert not end.code, f"apps.{app} {shlex.join(arguments)}"


# tests/studies carries out the study, whose commands depend on each other's steps.
WITH_COMMANDS = [page for page in PAGES if any(commands_of(page)) and page.name != "study.md"]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda p: p.name)
def test_the_commands_of_a_page_run(page, users_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "home"))
    for ranks, app, arguments in commands_of(page):
        if app == "train":  # as it stands, with any cluster's keys
            own = [each.replace("launcher=mine", "launcher=slurm") for each in arguments]
            is_surgery = any(each.startswith("model.rope_scaling") for each in own)
            start = "init_from=hub" if is_surgery else "init_from=null"
            run_here(app, [*own, start, "--cfg"], monkeypatch)
        if "sources=[dclm]" in arguments:  # terabytes, from the hub
            assert load_prepare_command(arguments).launcher.nodes > 1
        elif ranks:
            run_app(app, *shrunk(app, arguments), ranks=ranks, cwd=tmp_path / "home")
        else:
            run_here(app, shrunk(app, arguments), monkeypatch)


def test_the_python_pages_code_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for page in ("python.md", "plugins.md", "rl.md"):
        for block in blocks_of(ROOT / "docs" / page, "python"):
            exec(block, names)
    assert len(bl.Report("runs").table) > 5
