"""lm-eval tasks on the embedded corpus's held-out text: one for each kind of request."""

import random
import re
from pathlib import Path
from typing import Any

import yaml

from bytelatent.data import embedded
from bytelatent.system.files import Row, write_rows

_SETTINGS: dict[str, dict[str, Any]] = {
    "python_docs_perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [
            {"metric": "bits_per_byte", "aggregation": "bits_per_byte", "higher_is_better": False}
        ],
    },
    "python_docs_next_word": {
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    },
    "python_code_line_end": {
        "output_type": "generate_until",
        "doc_to_text": "context",
        "doc_to_target": "ending",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}
NAMES = tuple(_SETTINGS)
_QUESTIONS = 200
_CONTEXT_CHARACTERS = 240


def folder() -> Path:
    """Holds a task file and its rows for each of `NAMES`."""
    return embedded.built("tasks", _write_tasks)


def _write_tasks(folder: Path) -> None:
    docs, code = (embedded.texts(source, "*.val.jsonl") for source in embedded.SOURCES)
    rows = ([{"text": text} for text in docs], _next_words(docs), _line_ends(code))
    for name, task_rows in zip(NAMES, rows, strict=True):
        (folder / name).mkdir()
        write_rows(folder / name / "test.jsonl", task_rows)
        task = {"task": name, "test_split": "test", "metadata": {"version": 1}, **_SETTINGS[name]}
        (folder / name / f"{name}.yaml").write_text(yaml.safe_dump(task))


def _next_words(texts: list[str]) -> list[Row]:
    """The true next word among three from elsewhere, so guessing, by frequency too, gets 1/4."""
    cases = []
    for text in texts:
        for line_start, words in _lines(text):
            if len(words) > 6 and words[5].isalpha() and len(words[5]) > 3:
                context = text[:line_start] + " ".join(words[:5])
                cases.append((context[-_CONTEXT_CHARACTERS:].rstrip(), words[5]))
    rng, rows = random.Random(0), []
    for context, word in rng.sample(cases, min(_QUESTIONS, len(cases))):
        choices = {word: None}
        while len(choices) < 4:
            choices[rng.choice(cases)[1]] = None
        order = rng.sample(list(choices), 4)
        rows.append({"context": context, "choices": order, "answer": order.index(word)})
    return rows


def _line_ends(texts: list[str]) -> list[Row]:
    """A line of code up to its last space."""
    rows = []
    for text in texts:
        for line_start, words in _lines(text):
            if sum(map(bool, words)) > 2 and words[-2] and 0 < len(words[-1]) <= 10:
                context = text[:line_start] + " ".join(words[:-1])
                rows.append({"context": context[-_CONTEXT_CHARACTERS:], "ending": f" {words[-1]}"})
    return random.Random(0).sample(rows, min(_QUESTIONS, len(rows)))


def _lines(text: str) -> list[tuple[int, list[str]]]:
    """Each line's offset, and its parts between spaces."""
    return [(line.start(), line[0].split(" ")) for line in re.finditer(r".+", text)]
