"""What one update of large_lm asks of an emulated H100, beside torchtitan's:

  python -m bytelatent.emulation -m scripts.bench.gpu_counts [OVERRIDES]

Each contender is rank 0 of 8 with 4 rows, in a process of its own, and the same code counts all.
"""

import argparse
import sys
import tempfile
from collections.abc import Mapping, Sequence

import bytelatent as bl
from bytelatent.commands.emulated_updates import count_run
from bytelatent.emulation.counts import WARMUP_UPDATES, Counts, count_update
from bytelatent.emulation.peers import as_rank
from bytelatent.system.gpus import is_emulated
from scripts.bench import titan_trainer
from scripts.bench.contest import OURS, in_own_process
from scripts.bench.titan_trainer import TitanSettings

RANKS = 8
LARGE_LM = ("+experiment=large_lm", "model.vocab_size=128256", "data.global_batch_size=32")
PEERS = {
    "torchtitan, fewest bytes": TitanSettings(),
    "with fused projections": TitanSettings(fuses_qkv=True, fuses_swiglu=True),
    "as its Llama recipes": TitanSettings(
        fuses_qkv=True,
        complex_rope=True,
        flex_attention=True,
        loss_chunks=8,
        reshards_after_forward=True,
    ),
}
# A row's title, its field of Counts, its unit, and the decimals shown.
ROWS = (
    ("Matmul TFLOP, outside attention", "matmul_flops", 1e12, 1),
    ("GB moved by all other kernels", "other_bytes", 1e9, 1),
    ("Launches", "launches", 1, 0),
    ("GB gathered and scattered", "collective_bytes", 1e9, 2),
    ("Peak GiB", "peak_bytes", 2**30, 1),
    ("Host syncs", "host_syncs", 1, 0),
)


def count(name: str, overrides: Sequence[str]) -> Counts:
    config = bl.load_config([*LARGE_LM, *overrides])
    if name == OURS:
        return count_run(config, rank=0, ranks=RANKS)
    with as_rank(0, RANKS), tempfile.TemporaryDirectory() as folder:
        update = titan_trainer.titan_update(config, PEERS[name], folder)
        for _ in range(WARMUP_UPDATES):
            update()
        return count_update(update)


def print_table(counts: Mapping[str, Counts]) -> None:
    print(f"| | {' | '.join(counts)} |")
    print("| --- " * (1 + len(counts)) + "|")
    for title, field, unit, decimals in ROWS:
        cells = [f"{getattr(each, field) / unit:,.{decimals}f}" for each in counts.values()]
        print(f"| {title} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of large_lm's sizes, for all contenders")
    overrides = parser.parse_args().overrides
    if not is_emulated():
        parser.error("run it as: python -m bytelatent.emulation -m scripts.bench.gpu_counts")
    names = [OURS]
    if titan_trainer.is_installed():
        names += PEERS
    else:
        print(f"torchtitan is left out. To add it: {titan_trainer.INSTALL}", file=sys.stderr)
    print_table({name: in_own_process(count, name, overrides) for name in names})


if __name__ == "__main__":
    main()
