import json
import re

import pytest

import bytelatent as bl
from bytelatent.config.keys import all_keys
from scripts import config_reference
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_config_reference_is_the_schemas():
    assert config_reference.PAGE.read_text(encoding="utf-8") == config_reference.page()
    sections = {key.rpartition(".")[0] for key in all_keys(bl.RunConfig)}
    page = config_reference.page()
    assert [key for key in all_keys(bl.RunConfig).keys() - sections if f"`{key}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"]\((?!http)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page_and_the_python_page_every_public_name():
    readme, python = (ROOT / "README.md").read_text(), (ROOT / "docs/python.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []
    assert [name for name in bl.__all__ if f"bl.{name}" not in python] == []
    assert all(getattr(bl, name).__name__ == name for name in bl.__all__)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_is_stored_small_and_with_the_outputs_of_one_run(path):
    text = path.read_text(encoding="utf-8")
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    kinds = {output["output_type"] for cell in cells for output in cell["outputs"]}
    assert "execute_result" in kinds and "error" not in kinds
    assert len(text) < 200_000 and not re.search(r"/(tmp|home|root)/", text)
