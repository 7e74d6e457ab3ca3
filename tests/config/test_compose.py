from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf

import bytelatent as bl
from bytelatent.config.compose import to_yaml
from bytelatent.config.keys import all_keys, flatten
from bytelatent.config.refusals import REFUSED
from bytelatent.system.host import conf_dir
from tests.helpers import ROOT

EXPERIMENTS = sorted(path.stem for path in (conf_dir() / "experiment").glob("[!_]*.yaml"))


def test_large_lm_has_every_value_of_linguas_recipe(public_data):
    recipe = public_data.parent / "recipes/lingua_large_lm.yaml"
    if not recipe.exists():
        pytest.skip("the recipe does not lie beside BYTELATENT_TEST_DATA")
    ours = OmegaConf.create(bl.load_config(["+experiment=large_lm"]).model_dump())
    assert OmegaConf.merge(ours, OmegaConf.load(recipe)) == ours
    assert ours.data.global_batch_size == 256


@pytest.mark.parametrize("experiment", EXPERIMENTS)
@pytest.mark.parametrize("scale", [[], ["+scale=tiny"]])
def test_a_saved_config_loads_as_the_same_run(experiment, scale, tmp_path):
    text = r"""eval.prompts=['\${HOME} é, "1e3"', '1e3', 'null']"""
    settings = ["eval.enabled=false"] * (experiment == "orm")  # which has no use for prompts
    settings += ["init_from=null"] * experiment.startswith(
        ("minimax", "diffusion_gemma")
    )  # which is not at hand
    config = bl.load_config([f"+experiment={experiment}", *scale, text, *settings])
    assert config.eval.prompts == ['${HOME} é, "1e3"', "1e3", "null"]
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert bl.load_config([f"+experiment={tmp_path}/config.yaml"]) == config


def test_the_default_is_the_quickstart():
    assert bl.load_config() == bl.load_config(["+experiment=quickstart"])
    assert bl.load_config(["name=mine"]).dump_dir == "runs/mine"


def test_tiny_goes_over_the_experiment_and_under_the_command_line():
    config = bl.load_config(["model.n_layers=2", "+scale=tiny", "+experiment=large_lm"])
    assert (config.model.dim, config.model.n_layers, config.optim.lr) == (64, 2, 3e-3)
    assert set(config.data.sources) == {"python_docs", "python_code"}
    assert config.dump_dir == "runs/large_lm_tiny"


def test_a_group_on_the_command_line_replaces_the_experiments():
    assert bl.load_config(["+experiment=large_lm", "model=llama_debug"]).model.dim == 64


@pytest.mark.parametrize(
    ("override", "mix"),
    [
        ("data.sources={a.jsonl:1,b/c:2}", {"a.jsonl": 1, "b/c": 2}),
        ("+data.sources.wiki=5", {"dclm_baseline_1.0": 100, "wiki": 5}),
        ("data.sources.dclm_baseline_1.0=3", {"dclm_baseline_1.0": 3}),
    ],
)
def test_a_whole_mix_replaces_and_one_weight_merges(override, mix):
    assert bl.load_config(["+experiment=large_lm", override]).data.sources == mix


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "no key optim.lrr. Did you mean optim.lr?"),
        ("+optim.lrr=1", "Did you mean optim.lr?"),
        ("++lrr=1", "Did you mean optim.lr?"),
        ("+modle.dim=1", "Did you mean model.dim?"),
        ("batch_size=1", "Did you mean data.batch_size?"),
        ("optim={lrr:1}", "lrr"),
        ("+experiment=larg_lm", "Did you mean large_lm?"),
        ("+experimnt=debug", "Did you mean +experiment?"),
        ("model=lama_1b", "Did you mean llama_1b?"),
        ("model.n_heads=5", "model.n_heads=5 does not divide model.dim=128. Use 2 or 4 heads"),
        ("model.n_kv_heads=3", "model.n_kv_heads=3 does not divide"),
        ("model.head_dim=7", "even number"),
        ("steps=0", "steps=0: Input should be greater than 0"),
        ("optim.lr=nan", "optim.lr=nan"),
        ("optim.scheduler=cos", "'cosine'"),
        ("optim.lr=1,2", "--multirun"),
        ("data.sources={}", "no source with a positive weight"),
        ("data.sources={a:-1}", "data.sources.a=-1"),
        ("data.tokenizer.path=null", "Set data.tokenizer.path"),
        ("distributed.recompute_layers=[3]", "must stay below model.n_layers"),
        ("name=${nowhere}", "nowhere"),
        ("optim.scheduler=a(b", "quote the value"),
        ("eval=null", "takes the name of a file in conf/eval/"),
        ("+scale=null", "conf/scale/"),
        ("optim=3", "conf/optim/"),
        ("eval.harness.tasks=[piqa,piqa]", "names piqa twice"),
        ("model.rope_scaling={rope_type:llama3,factor:2}", "scaling.original_max_position_embed"),
        ("model.rope_scaling={rope_type:linear,factor:2,beta_fast:1}", "beta_fast does not belong"),
        ("steps", "key=value"),
        ("+experiment=absent.yaml", "Cannot read the experiment file absent.yaml"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(override, message):
    with pytest.raises(bl.UserError) as error:
        bl.load_config([override])
    assert message in str(error.value)
    assert len(str(error.value).splitlines()) <= 4


@pytest.mark.parametrize("text", ["a(b", "it's é", "007", "[x]", "$HOME", 'say "hi" now', "a=b"])
def test_names_stay_text(text):
    assert bl.load_config([f"name={text}"]).dump_dir == f"runs/{text}"


def test_a_saved_config_under_a_new_name_or_scale_keeps_out_of_the_old_folder(tmp_path):
    (tmp_path / "config.yaml").write_text(to_yaml(bl.load_config(["dump_dir=old/a"])))

    def load(*overrides):
        return bl.load_config([f"+experiment={tmp_path}/config.yaml", *overrides])

    assert [load().dump_dir, load("name=b").dump_dir] == ["old/a", "old/b"]
    assert load("+scale=tiny").dump_dir == "old/quickstart_tiny"
    assert load("model=llama_1b").model.dim == 2048


@pytest.mark.parametrize(
    "sweep", ["model=glob(nothing*)", "optim.lr=interval(0,1)", "seed=range(0,0)"]
)
def test_a_sweep_needs_listed_values(sweep):
    with pytest.raises(bl.UserError, match="lists no values"):
        bl.load_sweep([sweep])


def test_a_misspelt_key_in_a_file_gets_the_nearest_key(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [debug, _self_]\noptim: {warmpu: 1}\n")
    with pytest.raises(bl.UserError, match=r"Did you mean optim\.warmup"):
        bl.load_config([f"+experiment={tmp_path}/mine.yaml"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_experiment_file_can_extend_a_built_in_one(tmp_path, encoding):
    text = "defaults: [debug, _self_]\r\nsteps: 7\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    config = bl.load_config([f"+experiment={tmp_path}/mine.yaml"])
    assert (config.name, config.steps, config.model.dim) == ("mine", 7, 64)


def test_loading_works_inside_another_hydra_app(tmp_path):
    (tmp_path / "theirs.yaml").write_text("a: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert bl.load_config(["steps=3"]).steps == 3
        assert hydra.compose("theirs").a == 1


def test_each_run_of_a_sweep_has_its_own_folder():
    configs = bl.load_sweep(["optim.lr=1e-3,3e-3", "data.sources={a/b:1},{a_b:1}", "steps=5"])
    folders = {Path(config.dump_dir) for config in configs}
    assert len(folders) == 4
    assert {folder.parent for folder in folders} == {Path("runs/quickstart")}
    assert configs[-1].data.sources == {"a_b": 1}


def test_a_sweep_is_refused_as_a_whole():
    with pytest.raises(bl.UserError, match="n_heads=5"):
        bl.load_sweep(["model.n_heads=4,5"])


def test_every_key_has_help_and_every_refusal_is_in_the_docs():
    keys = all_keys(bl.RunConfig)
    assert [key for key in flatten(bl.load_config()) if not keys[key].description] == []
    page = " ".join((ROOT / "docs/configuration.md").read_text().replace("`", "").split())
    assert [rule.message for rule in REFUSED if rule.message not in page] == []
