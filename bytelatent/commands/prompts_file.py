"""A file of prompts, whose records apps.generate writes back with their completions."""

import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bytelatent.config.commands import GenerateCommand
from bytelatent.core.errors import UserError
from bytelatent.data.config import ReadingConfig
from bytelatent.data.formats.reading import place_of, read_records
from bytelatent.data.formats.streams import BadRecord
from bytelatent.system.files import Row, write_file

logger = logging.getLogger(__name__)

_READING = ReadingConfig(text_field="prompt", text_unit="line")
_RESULT = "completion"


class PromptsFile:
    """Making one reads and checks it all, so that a mistake shows before the model is loaded."""

    def __init__(self, command: GenerateCommand) -> None:
        self._command = command
        self._out = Path(command.out).expanduser() if command.out else None
        if self._out:
            _check_is_free(self._out)
        path = Path(str(command.prompts_file)).expanduser()
        self._records: list[Row] = []
        self._prompts: list[Any] = []
        for record in read_records(path, _READING):
            place = place_of(path, record)
            if isinstance(record.fields, BadRecord):
                raise UserError(f"{place}: {record.fields}")
            self._prompts.append(self._prompt_of(record.fields, place))
            self._records.append(record.fields)
        if not self._records:
            raise UserError(f"{path} holds no prompts. Write one on each line.")

    def complete(self, generate: Callable[[Sequence[Any]], list[str]], writes: bool) -> None:
        results = zip(self._records, generate(self._prompts), strict=True)
        if not writes:
            return
        rows = (record | {_RESULT: text} for record, text in results)
        text = "".join(json.dumps(row, default=str, ensure_ascii=False) + "\n" for row in rows)
        lines = text.encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does
        if self._out is None:
            sys.stdout.flush()
            sys.stdout.buffer.write(lines)
            return
        self._out.parent.mkdir(parents=True, exist_ok=True)
        write_file(self._out, lines)
        logger.info("Wrote %d completion(s) to %s", len(self._records), self._out)

    def _prompt_of(self, fields: Row, place: str) -> str | list[Row]:
        if _RESULT in fields:
            raise UserError(f"{place} has a {_RESULT} already, which would be lost. Rename it.")
        prompt = fields.get("prompt", fields.get("messages"))
        if not isinstance(prompt, str | list):
            raise UserError(
                f"{place} has no prompt: it needs a text in the field prompt, or a list in "
                f"messages. Its fields are {', '.join(fields) or 'none'}."
            )
        if isinstance(prompt, str) and not self._command.chat:
            return prompt
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not turns or not all(isinstance(each, dict) and "role" in each for each in turns):
            raise UserError(f"{place}: each message needs a role and a content.")
        if self._command.system is None or turns[0]["role"] == "system":
            return turns
        return [{"role": "system", "content": self._command.system}, *turns]


def _check_is_free(out: Path) -> None:
    if os.path.lexists(out):
        raise UserError(f"{out} exists already. Choose another out=, or delete it first.")
    nearest = next(each for each in out.absolute().parents if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"{nearest} is not a folder that you can write. Choose another out=.")
