import pytest

import bytelatent as bl
from bytelatent.convert.conversion import convert


@pytest.fixture
def real_recipes(public_data):
    return public_data.parent / "recipes"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "converted.yaml"


@pytest.fixture
def converted(tmp_path, out):
    """Converts a file, or text under a file's name, and loads the result without any weights."""

    def run(recipe, *arguments, name="recipe.yaml"):
        if isinstance(recipe, str | bytes):
            (tmp_path / name).write_bytes(recipe.encode() if isinstance(recipe, str) else recipe)
            recipe = tmp_path / name
        convert(str(recipe), [f"out={out}", "overwrite=true", *arguments])
        return bl.load_config([f"+experiment={out}", "init_from=null"])

    return run
