"""Files from the Hugging Face hub, through its cache."""

import re
from collections.abc import Sequence
from pathlib import Path

from bytelatent.core.errors import UserError


def is_hub_name(name: str) -> bool:
    """Whether it can only be one. A path into a folder that exists is a mistyped path."""
    is_local = Path(name).exists() or Path(name.partition("/")[0]).is_dir()
    return not is_local and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None


def download(name: str, files: Sequence[str], revision: str | None = None) -> Path:
    """The folder that holds those of `files` that the repository has."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class QuietForSmallFiles(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            options["disable"] = not any(file.endswith(".safetensors") for file in files) or None
            super().__init__(*arguments, **options)

    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=list(files), tqdm_class=QuietForSmallFiles
        )
    except Exception as error:  # of the network, the hub or the disk
        raise UserError(
            f"{name} is not a file or folder here, and the Hugging Face hub did not supply it "
            f"({type(error).__name__}). Check the name, log in if it is gated, or give a folder."
        ) from None
    return Path(folder)
