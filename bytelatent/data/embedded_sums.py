"""Sums of two digits, in the shapes that post-training reads."""

from collections.abc import Callable
from itertools import product
from pathlib import Path

from bytelatent.core.seeds import derive_seed
from bytelatent.system.files import Row, write_rows


def _solved(a: int, b: int) -> Row:
    return {"question": f"What is {a} + {b}?", "answer": f"#### {a + b}"}


def _paired(a: int, b: int) -> Row:
    return {"question": f"What is {a} + {b}?", "chosen": f"#### {a + b}", "rejected": "No idea."}


def _judged(a: int, b: int) -> Row:
    slip = derive_seed(0, a, b) % 2
    steps = [f"{a} + {b} = {a + b}", "So it is unknown." if slip else f"So it is {a + b}."]
    return {"prompt": f"What is {a} + {b}?", "completions": steps, "labels": [True, not slip]}


SOURCES: dict[str, Callable[[int, int], Row]] = {
    "sums": _solved,
    "sum_pairs": _paired,
    "sum_steps": _judged,
}


def write(folder: Path) -> None:
    sums = sorted(product(range(10), repeat=2), key=lambda terms: derive_seed(1, *terms))
    for name, shape in SOURCES.items():
        (folder / name).mkdir()
        rows = [shape(*terms) for terms in sums]
        write_rows(folder / name / f"{name}.jsonl", rows[16:])
        write_rows(folder / name / f"{name}.val.jsonl", rows[:16])
