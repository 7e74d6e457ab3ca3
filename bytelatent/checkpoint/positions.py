"""Records of where a run stood in its data. They are far smaller than checkpoints, and all stay."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bytelatent.system.files import read_json, write_file


class DataPosition(NamedTuple):
    step: int
    config: dict[str, Any]
    """The run's, under which it read on from here."""
    state: dict[str, Any]
    """As a checkpoint's data.json has it."""


@dataclass(frozen=True)
class PositionStore:
    path: Path

    def steps(self) -> list[int]:
        return sorted(int(file.stem) for file in self.path.glob("[0-9]" * 10 + ".json"))

    def __getitem__(self, step: int) -> DataPosition:
        return DataPosition(**read_json(self._file(step)))

    def add(self, position: DataPosition) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_file(self._file(position.step), json.dumps(position._asdict()))

    def forget_after(self, step: int) -> None:
        for later in self.steps():
            if later > step:
                self._file(later).unlink()

    def _file(self, step: int) -> Path:
        return self.path / f"{step:010d}.json"
