"""Runs the notebooks, and stores them with their outputs: python -m scripts.store_notebooks"""

import os
import tempfile
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).parent.parent


def store(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, record_timing=False, coalesce_streams=True)
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            forms = output.get("data", {})
            # A repository's browser shows no frames, and a whole report would be most of the file.
            if "<iframe" in forms.get("text/html", ""):
                output["data"] = {"text/plain": "(Run this cell to see the report.)"}
    text = nbformat.writes(notebook).replace(f"{folder}/", "")
    path.write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(ROOT)
    for each in sorted(ROOT.glob("notebooks/*.ipynb")):
        store(each)
        print(f"{each.name}: {each.stat().st_size // 1000} KB")
