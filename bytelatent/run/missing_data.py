"""The commands that fetch the public data and tokenizers which our experiments name."""

import shlex
from pathlib import Path

from bytelatent.data.config import DataConfig
from bytelatent.preparation.inputs import PRESETS

# All of DCLM is several terabytes, and so many of its files hold about what large_lm reads.
_MOST_FILES = {"dclm": 600}
_LLAMA_3_TOKENIZER = "cl_toplang_128k.tiktoken"  # as Lingua names it


def fetching_advice(data: DataConfig) -> str:
    """Lines for the end of an error. Empty if nothing that is missing is known to be public."""
    commands = [*_for_sources(data), *_for_tokenizer(data)]
    if not commands:
        return ""
    lines = [f"  python -m apps.prepare {shlex.join(keys)}" for keys in commands]
    advice = "\n".join(["", "To fetch what is missing, run:", *lines])
    if _for_tokenizer(data):
        advice += "\nLlama 3's tokenizer is gated: accept its licence, and run `hf auth login`."
    return advice + "\nTo try the experiment without any download, add +scale=tiny."


def _for_sources(data: DataConfig) -> list[list[str]]:
    commands = []
    for preset, (name, _) in PRESETS.items():
        is_missing = (
            name in data.source_names and not Path(data.root_dir, name).expanduser().exists()
        )
        if is_missing and "://" not in data.root_dir:
            limit = [f"max_files={_MOST_FILES[preset]}"] if preset in _MOST_FILES else []
            commands.append([f"sources=[{preset}]", f"root_dir={data.root_dir}", *limit])
    return commands


def _for_tokenizer(data: DataConfig) -> list[list[str]]:
    path = Path(data.tokenizer.path or "").expanduser()
    if path.name != _LLAMA_3_TOKENIZER or path.exists():
        return []
    return [[f"new_tokenizer.path={path}", "new_tokenizer.fetch=llama3"]]
