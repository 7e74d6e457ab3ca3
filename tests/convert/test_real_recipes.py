import re
from pathlib import Path

import pytest

import bytelatent as bl
from bytelatent.config.keys import flatten
from bytelatent.convert.megatron.flags import TABLE
from scripts.flag_tables import flag_tables

PAGE = Path(__file__).parents[2] / "docs" / "converting.md"
RECIPES = {
    "large_lm": ["lingua_large_lm.yaml"],
    "minimax_m2_hellaswag": ["automodel_minimax_m2.5_hellaswag_pp.yaml"],
    "diffusion_gemma_gsm8k": ["automodel_diffusion_gemma_sft.yaml"],
    "bloom_3d": ["bloom_azureml_job.yaml", "model.dim=14400"],
}


@pytest.mark.parametrize("experiment", RECIPES)
def test_a_recipe_gives_our_experiment_but_for_the_documented_keys(
    experiment, real_recipes, converted, out
):
    file, *mending = RECIPES[experiment]
    theirs = flatten(converted(real_recipes / file, f"name={experiment}", *mending))
    ours = flatten(bl.load_config([f"+experiment={experiment}", "init_from=null"]))
    documented = re.findall(rf"^\| `{experiment}` \| (.*?) \|", PAGE.read_text(), re.MULTILINE)
    differing = {key for key in ours | theirs if ours.get(key) != theirs.get(key)}
    assert differing == set(re.findall(r"`(.*?)`", " ".join(documented)))
    origin = re.compile(r"^init_from: .*", re.MULTILINE)
    own_file = PAGE.parents[1] / "conf" / "experiment" / f"{experiment}.yaml"
    assert origin.findall(out.read_text()) == origin.findall(own_file.read_text())


def test_the_bloom_job_is_refused_for_its_width_until_the_file_is_mended(
    real_recipes, converted, out
):
    job = real_recipes / "bloom_azureml_job.yaml"
    with pytest.raises(bl.UserError, match=r"96 does not divide model\.dim=144400"):
        converted(job)
    assert not out.exists()
    assert converted(job.read_text().replace("144400", "14400")).model.ffn_width == 57600


def test_each_flag_of_mindspeed_has_a_status(real_recipes):
    source = (real_recipes / "mindspeed_arguments.txt").read_text()
    flags = re.findall(r"""add_argument\(\s*['"]--([\w-]+)""", source)
    assert len(flags) == source.count("add_argument(")
    assert set(flags) <= TABLE.rules.keys()


def test_the_page_has_the_current_tables():
    remedy = "End it with the output of python -m scripts.flag_tables"
    assert PAGE.read_text().endswith(flag_tables()), remedy
