"""What large and hostile inputs cost, through the commands that a user runs:

  python -m scripts.bench.large_inputs

Each command starts with an empty cache. Memory is the peak resident size of its largest process.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bytelatent.system.host import python_path

DEBUG = ("+experiment=debug", "eval=none", "data.load_async=false")
SFT = ("+experiment=sft", "+scale=tiny", "data.packing=false", "--preview")
_CAP_BYTES = 2 * 10**9

# What was tried, and its figures.
Line = tuple[str, str]


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:,.0f} MB"


def train(folder: Path, arguments: Sequence[str], refusal: str | None = None) -> Cost:
    """With `refusal`, the command has 2 GB of address space, and must fail with those words."""
    cap = partial(resource.setrlimit, resource.RLIMIT_AS, (_CAP_BYTES, _CAP_BYTES))
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "apps.train", *arguments],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": python_path(), "BYTELATENT_CACHE": cache},
            stdout=output,
            stderr=output,
            preexec_fn=cap if refusal else None,
        )
        _, status, usage = os.wait4(process.pid, 0)
        cost = Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        printed = output.read()
    if process.returncode != (2 if refusal else 0) or (refusal or "") not in printed:
        sys.exit(f"This ended with status {process.returncode}:\n{printed}")
    return cost


def write_small_files(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.jsonl").write_text(json.dumps({"text": f"document {number}"}) + "\n")


def many_files(folder: Path) -> Iterator[Line]:
    for count in (1, 500, 5_000):
        write_small_files(folder / f"f{count}", count)
        arguments = [*DEBUG, f"name=f{count}", "steps=1", f"data.sources={{f{count}:1}}"]
        yield f"A first step, on a source of {count:,} file(s)", str(train(folder, arguments))


def long_history(folder: Path) -> Iterator[Line]:
    arguments = [*DEBUG, "name=history", "stop.every_steps=10"]
    yield "Ten steps of a new run", str(train(folder, arguments))
    metrics = folder / "runs/history/metrics.jsonl"
    rows = metrics.read_bytes()
    with metrics.open("ab") as file:
        for _ in range(60_000 - 1):
            file.write(rows)
    yield "Ten more, after 600,000 rows of metrics", str(train(folder, arguments))


def long_document(folder: Path) -> Iterator[Line]:
    (folder / "long.txt").write_text("word " * 3_400_000)
    arguments = [*DEBUG, "steps=1", "data.sources={long.txt:1}", "data.global_batch_size=256"]
    yield "A step of 256 rows from one document of 17 MB", str(train(folder, arguments))


def many_sources(folder: Path) -> Iterator[Line]:
    write_small_files(folder / "sources", 1_000)
    mix = ",".join(f"sources/{number}.jsonl:1" for number in range(1_000))
    train(folder, [*DEBUG, "steps=1", f"data.sources={{{mix}}}", "data.global_batch_size=1024"])
    [state] = folder.glob("runs/debug/checkpoints/*/data.json")
    yield "The data state of 1,000 sources and 1,024 rows", f"{state.stat().st_size / 1e6:.1f} MB"


def refusals(folder: Path) -> Iterator[Line]:
    levels = [f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]" for level in range(9)]
    (folder / "bomb.yaml").write_text("\n".join(["a0: &a0 [x]", *levels]))
    yield "Refusing an alias bomb", str(train(folder, ["+experiment=bomb.yaml"], "bomb.yaml"))

    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (folder / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    (folder / "loop.jinja").write_text("{% for n in range(99999) %}" * 2 + "{% endfor %}" * 2)
    arguments = [*SFT, "data.sources={chat.jsonl:1}", "data.chat_template=loop.jinja"]
    yield "Refusing a template that never ends", str(train(folder, arguments, "loop.jinja"))

    with (folder / "huge.jsonl").open("w") as file:
        file.write('{"text": "')
        file.writelines("word " * 200_000 for _ in range(3_000))
        file.write('"}\n')
    arguments = [*DEBUG, "data.sources={huge.jsonl:1}"]
    yield "Refusing a record of 3 GB", str(train(folder, arguments, "huge.jsonl"))


CASES = {
    case.__name__: case
    for case in (many_files, long_history, long_document, many_sources, refusals)
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", action="append", choices=list(CASES))
    names = parser.parse_args().only or CASES
    print("| Work | Cost |\n| --- | --- |")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for work, cost in CASES[name](Path(folder)):
                print(f"| {work} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
