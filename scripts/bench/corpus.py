"""The data path, from raw files to batches: python -m scripts.bench.corpus SCRATCH_DIR

It writes a corpus of --gigabytes there, needs three times that much room, and deletes it again.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import psutil

import bytelatent as bl
from bytelatent.data import embedded
from bytelatent.data.config import DataConfig, ReadingConfig, TokenizerConfig
from bytelatent.data.corpus import Corpus
from bytelatent.data.formats.megatron import write_pair
from bytelatent.data.indexes import TextIndex
from bytelatent.data.lanes import Mixture
from bytelatent.data.loader import PackedText
from scripts.bench.contest import OURS, print_rates, take_turns

TOKENIZER = TokenizerConfig(name="tiktoken", path="embedded://bpe-32000")
ROWS, LENGTH = 16, 4096


def write_corpus(folder: Path, gigabytes: int) -> None:
    """A file for each gigabyte, of documents about as long as web pages."""
    pieces = [text for source in embedded.SOURCES for text in embedded.texts(source, "*.chunk.*")]
    texts = ("".join(random.Random(n).sample(pieces, 2)) for n in range(20_000))
    endings = [orjson.dumps(text)[1:] + b"}\n" for text in texts]
    folder.mkdir()
    numbers = count()
    for part in range(gigabytes):
        with (folder / f"{part:02}.jsonl").open("wb") as file:
            while file.tell() < 1e9:
                file.write(b'{"text":"%d %s' % (n := next(numbers), endings[n % len(endings)]))
    os.sync()


def open_loader(source: Path, saved: dict[str, Any] | None = None) -> PackedText:
    config = DataConfig(
        sources={str(source): 1},
        seq_len=LENGTH,
        batch_size=ROWS,
        prefetch_size=2,
        tokenizer=TOKENIZER,
    )
    corpus = Corpus.find(config)
    return PackedText(Mixture(config, corpus.training(), corpus.tokenizer, seed=0), saved=saved)


def take(loader: PackedText, updates: int) -> None:
    for _ in range(updates):
        loader.next_update()


def tokenizing(file: Path, updates: int = 150) -> None:
    with closing(open_loader(file)) as loader:
        encoding: Any = loader._mixture.tokenizer
        encode, texts, tokens = encoding._encoding.encode_ordinary, [], 0
        with file.open("rb") as lines:
            while tokens < updates * ROWS * LENGTH:
                texts.append(orjson.loads(next(lines))["text"])
                tokens += len(encode(texts[-1]))
        take(loader, 1)
        contenders: dict[str, Callable[[], object]] = {
            OURS: partial(take, loader, updates),
            "bare tiktoken": lambda: sum(len(encode(text)) for text in texts),
        }
        print_rates("one worker, on text", take_turns(contenders, 5)[0], tokens / 1e6, "M tokens/s")


def reading_tokens(index: Path, updates: int = 600) -> None:
    rng = np.random.default_rng(0)
    documents: Any = (rng.integers(30_000, size=n) for n in rng.integers(200, 2500, 150_000))
    write_pair(index, documents, 32_000)
    with closing(open_loader(index)) as loader:
        take(loader, 1)
        seconds, _ = take_turns({OURS: partial(take, loader, updates)}, 5)
    print_rates("one worker, on tokens", seconds, updates * ROWS * LENGTH / 1e6, "M tokens/s")


def indexing(files: list[Path]) -> None:
    left = iter(files)
    seconds, _ = take_turns(
        {OURS: lambda: TextIndex([next(left)], ReadingConfig()).build()}, len(files)
    )
    print_rates("indexing, one core", seconds, 1000, "MB/s")


def starting(sources: dict[str, Path]) -> None:
    def start(source: Path, saved: dict[str, Any] | None) -> tuple[float, float, dict[str, Any]]:
        began, others = time.perf_counter(), set(psutil.Process().children())
        with closing(open_loader(source, saved)) as loader:
            take(loader, 1)
            seconds = time.perf_counter() - began
            take(loader, 20)
            [worker] = set(psutil.Process().children()) - others
            return seconds, worker.memory_info().rss / 1e6, loader.state()

    states = {name: start(source, None)[2] for name, source in sources.items()}
    figures: dict[str, list[tuple[float, ...]]] = {name: [] for name in sources}
    for _ in range(25):  # most of a start is the worker's imports, which vary widely
        for name, source in sources.items():
            first, memory, _ = start(source, None)
            figures[name].append((first, start(source, states[name])[0], memory))
    print("\n| corpus | first batch, s | resume, s | worker, MB |\n| --- | --- | --- | --- |")
    for name, rows in figures.items():
        medians = (f"{statistics.median(values):.2f}" for values in zip(*rows, strict=True))
        print(f"| {name} | {' | '.join(medians)} |", flush=True)


def resident_bytes(process: psutil.Process) -> int:
    """With its children's."""
    with suppress(psutil.NoSuchProcess):
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0


def shuffling(source: Path, gigabytes: int) -> None:
    command = [sys.executable, "-m", "apps.prepare", f"sources=['{source}']"]
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([*command, f"root_dir={source.parent}/out"], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, resident_bytes(process))
        time.sleep(0.2)
    if process.returncode:
        sys.exit("apps.prepare failed.")
    rate = gigabytes * 3600 / (time.perf_counter() - began)
    print(f"\napps.prepare: {rate:.0f} GB an hour, in {peak / 1e9:.2f} GB over all its processes")


def training_for_long(source: Path, folder: Path) -> None:
    settings = "+experiment=debug steps=5000 eval=none model.n_layers=1 data.batch_size=8"
    settings += " checkpoint.dump.every=250 checkpoint.eval.every=null"
    config = bl.load_config(
        [
            *settings.split(),
            f"dump_dir={folder}",
            f"data.sources={{{source}:1}}",
            "logging.freq=1000",
        ]
    )
    sizes = []
    with bl.Trainer(config) as trainer:
        for step in range(1, config.steps):
            trainer.step()
            if step % 1000 == 999:
                sizes.append(f"{resident_bytes(psutil.Process()) / 1e6:.0f}")
    print(f"\nMB of trainer and worker, every 1,000 steps: {', '.join(sizes)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--gigabytes", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=os.path.abspath(arguments.scratch)) as name:
        os.environ["BYTELATENT_CACHE"] = f"{name}/cache"
        corpus = Path(name, "corpus")
        write_corpus(corpus, arguments.gigabytes)
        files = sorted(corpus.iterdir())
        indexing(files)
        tokenizing(files[0])
        reading_tokens(Path(name, "tokens.idx"))
        starting({"1 GB": files[0], f"{arguments.gigabytes} GB": corpus})
        shuffling(corpus, arguments.gigabytes)
        training_for_long(corpus, Path(name, "run"))


if __name__ == "__main__":
    main()
