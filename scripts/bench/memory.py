"""The planner's memory estimates against real runs: python -m scripts.bench.memory

On a CPU, what is measured is the most that malloc has handed out at once, which is what
`torch.cuda.max_memory_allocated` gives on a GPU, less what a run of a minute model needs.
"""

import ctypes
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import bytelatent as bl
from bytelatent.config.layouts import arrange
from bytelatent.core.shards import local_shard
from bytelatent.launchers.local import python_command, run_ranks
from bytelatent.parallel.world import World
from bytelatent.planning.memory import peak_memory
from bytelatent.run.setting import setting_of

COMMON = "+experiment=debug eval=none data.load_async=false data.doc_masking=false logging.freq=99"
LLAMA = "model={dim:512,n_layers:8,n_heads:8,n_kv_heads:4,vocab_size:16000} data.seq_len=512"
BLOOM = "model=bloom_560m model={dim:512,n_layers:8,n_heads:8,vocab_size:16000} data.seq_len=512"
MINUTE = "model={dim:32,vocab_size:260} data.seq_len=16"
CASES = [
    (1, LLAMA, ""),
    (1, LLAMA, "full_activation_checkpointing:true"),
    (2, LLAMA, ""),
    (4, LLAMA, "selective_activation_checkpointing:true"),
    (2, LLAMA, "tp_size:2"),
    (2, LLAMA, "pp_size:2"),
    (2, LLAMA, "cp_size:2"),
    (2, LLAMA, "pp_size:2,pp_schedule:interleaved_1f1b"),
    (4, BLOOM, "tp_size:2,pp_size:2"),
]


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((f"field{number}", ctypes.c_size_t) for number in range(10))


def bytes_in_use() -> int:
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = _MallocInfo
    info = ask()
    return info.field4 + info.field7  # mapped, and in the heaps


@contextmanager
def watching_memory() -> Iterator[list[int]]:
    """The list's one item is the peak above the start."""
    peak, is_over = [0], threading.Event()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        yield peak
        peak[0] = torch.cuda.max_memory_allocated()
        return
    start = bytes_in_use()

    def watch() -> None:
        while not is_over.is_set():
            peak[0] = max(peak[0], bytes_in_use() - start)
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    is_over.set()


def config_of(folder: Path, model: str, layout: str) -> bl.RunConfig:
    overrides = [*COMMON.split(), *model.split(), f"distributed={{{layout}}}"]
    return bl.load_config([*overrides, f"dump_dir='{folder}'"])


def measure(folder: Path, model: str, layout: str) -> None:
    """As one rank. A first, minute run pays for the imports and the process groups."""
    with bl.Trainer(config_of(folder / "minute", f"{model} {MINUTE}", layout)) as trainer:
        trainer.step()
    with watching_memory() as peak, bl.Trainer(config_of(folder / "run", model, layout)) as trainer:
        trainer.step()
        trainer.step()
        state = [*trainer.model.parameters(), *trainer._loop.optimizer.tensors().values()]
    mine = [peak[0], sum(local_shard(tensor).nbytes for tensor in state)]
    world = World.join() if torch.distributed.is_initialized() else World.alone()
    by_rank = world.gather(mine)
    if world.is_main:
        (folder / "result").write_text(
            json.dumps([max(each) for each in zip(*by_rank, strict=True)])
        )


def compare(ranks: int, model: str, layout: str) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = python_command("scripts.bench.memory", folder, model, layout, ranks)
        if run_ranks(command, ranks, {}, folder):
            sys.exit(f"The run with {layout} failed.")
        measured, state = json.loads((folder / "result").read_text())
        arrangement = arrange(config_of(folder, model, layout), ranks)
    setting = setting_of(arrangement, torch.cuda.is_available())
    estimate = max(sum(peak_memory(setting, n).values()) for n in range(setting.layout.pipeline))
    cells = [
        *("BLOOM" if model == BLOOM else "Llama", str(setting.layout), layout),
        *(f"{measured / 1e6:.0f}", f"{estimate / 1e6:.0f}", f"{estimate / measured - 1:+.0%}"),
        f"{state / (12 * setting.anatomy.total):.3f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    if len(sys.argv) == 5:
        if sys.argv[4] == "1":  # one device needs no process group
            del os.environ["RANK"]
        measure(Path(sys.argv[1]), *sys.argv[2:4])
        return
    rows = [compare(*case) for case in CASES]
    print("| model | layout | settings | measured MB | estimate | error | share of the state |")
    print("| --- " * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
