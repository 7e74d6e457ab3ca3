"""Copies of the code, which later edits cannot reach."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from bytelatent.system.host import IMPORT_ROOT, REVISION_FILE, code_revision, conf_dir


def snapshot(parent: Path, extra_files: Mapping[str, bytes] | None = None) -> Path:
    """A folder to import from. It is named for its contents, so equal code is stored once."""
    files = _code_files() | dict(extra_files or {})
    files[REVISION_FILE] = json.dumps(code_revision()).encode()
    folder = parent / hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:12]
    unfinished = parent / f".{uuid.uuid4().hex}"
    try:
        if not folder.exists():
            for name, content in files.items():
                (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
                (unfinished / name).write_bytes(content)
            unfinished.rename(folder)
    except OSError:
        if not folder.exists():  # which another command may have made meanwhile
            raise
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    return folder


def _code_files() -> dict[str, bytes]:
    """Laid out as an installed package is."""
    folders = {name: IMPORT_ROOT / name for name in ("bytelatent", "apps")}
    return {
        f"{name}/{file.relative_to(folder)}": file.read_bytes()
        for name, folder in (folders | {"bytelatent/conf": conf_dir()}).items()
        for file in folder.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
