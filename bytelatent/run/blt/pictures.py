"""The picture that apps.generate writes to `patches_out`."""

from pathlib import Path
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.run.blt.patches import Patches
from bytelatent.system.files import replacing

# It stands in a picture's metadata, and tells ours from a user's.
_CREATOR = "bytelatent apps.generate"
_FORMATS_WITH_A_CREATOR = ("png", "svg", "pdf")


def picture_path(name: str) -> Path:
    """Refuses a file that cannot be written, or that is not an earlier picture of ours."""
    from matplotlib.backend_bases import FigureCanvasBase

    path = Path(name).expanduser().absolute()
    if not path.suffix and not path.is_dir():
        path = path.with_suffix(".png")  # as matplotlib does
    if not path.parent.is_dir():
        raise UserError(f"patches_out: there is no folder {path.parent}. Create it first.")
    if path.exists() and not (path.is_file() and _CREATOR.encode() in path.read_bytes()):
        raise UserError(f"{path} exists already. Choose another patches_out, or delete it first.")
    if _format_of(path) not in FigureCanvasBase.get_supported_filetypes():
        raise UserError(f"patches_out: {path.name} must end in .png, .svg or .pdf.")
    return path


def save_picture(patches: Patches, path: Path) -> None:
    kind = _format_of(path)
    options: dict[str, Any] = {"format": kind, "dpi": 120}
    if kind in _FORMATS_WITH_A_CREATOR:
        options["metadata"] = {"Creator": _CREATOR}
    try:
        with replacing(path.resolve()) as file:
            patches.figure().savefig(file, **options)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write {path}: {error}") from None


def _format_of(path: Path) -> str:
    return path.suffix.lower().lstrip(".")
