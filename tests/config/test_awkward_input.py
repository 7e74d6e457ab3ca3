"""Configs that are too large to expand, and names that Hydra's grammar lacks."""

import subprocess

import pytest

import bytelatent as bl
from bytelatent.config.compose import to_yaml
from bytelatent.core.errors import UserError
from tests.helpers import ROOT, command


def bomb(opening, repeat):
    lines = [f"a{n + 1}: {opening(n + 1)}[{', '.join([repeat(n)] * 9)}]" for n in range(9)]
    return "\n".join([f"a0: {opening(0)}[x]", *lines])


PAST_THE_LIMITS = {
    "by aliases": bomb(lambda n: f"&a{n} ", lambda n: f"*a{n}"),
    r"by \${": bomb(lambda n: "", lambda n: f"'${{a{n}}}'"),
    r"values by \${": bomb(lambda n: "", lambda n: f"'${{..a{n}}}'"),
    "within its own value": "a: &a [*a]",
    "nested more than": "a: " + "[" * 200 + "]" * 200,
    "levels deep": "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60)),
    "larger than": "# " + "x" * 5_000_000,
}


@pytest.mark.parametrize("fault", PAST_THE_LIMITS)
def test_a_file_past_a_limit_is_refused_by_name(fault, tmp_path):
    (file := tmp_path / "large.yaml").write_text(PAST_THE_LIMITS[fault])
    with pytest.raises(UserError, match=rf"large\.yaml .*{fault}"):
        bl.load_config([f"+experiment={file}"])


def test_the_files_of_a_config_folder_have_the_same_limits(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/large.yaml").write_text(PAST_THE_LIMITS["by aliases"])
    with pytest.raises(UserError, match=r"large\.yaml .*by aliases"):
        bl.load_config(["model=large", f"hydra.searchpath=['file://{tmp_path}']"])


def test_aliases_and_interpolations_as_people_use_them_work(tmp_path):
    (file := tmp_path / "usual.yaml").write_text(
        "defaults: [debug, _self_]\n"
        "checkpoint: {dump: &rule {every: '${steps}', keep: 3}, eval: {<<: *rule, keep: 1}}\n"
    )
    assert bl.load_config([f"+experiment={file}"]).checkpoint.eval.every == 20


def test_an_override_that_is_nested_too_deeply_is_refused():
    with pytest.raises(UserError, match="nested too deeply"):
        bl.load_config(["eval.prompts=" + "[" * 2000 + "]" * 2000])


NAMES = [
    "données.jsonl",
    "my data (2).csv",
    "a[1].txt",
    "数据/甲",
    "007",
    "1.10",
    "null",
    "it's=1&2",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_source_may_have_any_name(name, tmp_path):
    mix = f"{{{name}:2, plain.txt: 0.5}}"
    config = bl.load_config([f"data.sources={mix}", f"data.sources_after={{5:{mix}}}"])
    assert config.data.sources == config.data.sources_after[5] == {name: 2, "plain.txt": 0.5}

    (file := tmp_path / "again.yaml").write_text(to_yaml(config))
    if "=" not in name:
        changed = bl.load_config([f"+experiment={file}", f"data.sources.{name}=3"])
        assert changed.data.sources == {name: 3, "plain.txt": 0.5}


def test_a_name_with_a_comma_is_quoted_and_a_sweep_is_named_for_its_sources():
    config = bl.load_config(["""data.sources={"a, b.txt":1,'c.txt':2,d\\ e.txt:3}"""])
    assert config.data.sources == {"a, b.txt": 1, "c.txt": 2, "d e.txt": 3}

    first, second = bl.load_sweep(["data.sources={é.txt:1},{ü.txt:1}"])
    assert (first.data.sources, second.data.sources) == ({"é.txt": 1}, {"ü.txt": 1})
    assert "é.txt" in first.dump_dir


def test_output_without_room_is_a_users_mistake():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            command("train", "--cfg"), stdout=full, stderr=subprocess.PIPE, text=True, cwd=ROOT
        )
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1 and "the standard output: No space" in done.stderr
