"""Finds a Hugging Face model's files. Only JSON and safetensors are ever read or fetched."""

from dataclasses import dataclass
from pathlib import Path

from bytelatent.core.errors import UserError
from bytelatent.system.files import read_json
from bytelatent.system.hub import download

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PEFT_SETTINGS, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def unreadable_weights(path: Path, error: Exception) -> UserError:
    return UserError(
        f"{path} is cut short or is not a safetensors file ({error}). Download it again; "
        "in a git clone, run git lfs pull."
    )


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    hub_name: str | None = None
    """If the folder is the hub's cache, where the weights arrive once they are needed."""

    def weights(self) -> list[Path]:
        self._fetch("config.json", INDEX)  # asking only for an absent file draws a warning
        names = [WEIGHTS]
        if (self.folder / INDEX).exists() and not (
            self.folder / WEIGHTS
        ).exists():  # as transformers
            index = read_json(self.folder / INDEX)
            if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
                raise UserError(f"{self.folder / INDEX} has no weight_map. Download it again.")
            names = sorted(set(map(str, index["weight_map"].values())))
        self._fetch(*names)
        paths = [self.folder / Path(name).name for name in names]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise UserError(
                f"{self.hub_name or self.folder} lacks {', '.join(missing)}. Download the model "
                "again. If it has only pickled weights (.bin), which could run code, convert them "
                "to safetensors first."
            )
        return paths

    def _fetch(self, *names: str) -> None:
        if self.hub_name:
            download(self.hub_name, names, revision=self.folder.name)
