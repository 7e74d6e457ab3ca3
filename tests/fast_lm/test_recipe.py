"""+experiment=fast_lm as a whole, and the quickstart that takes it."""

import sys

import pytest

import bytelatent as bl
from apps import quickstart
from bytelatent.commands.planning import size_up
from bytelatent.planning.config import PlanConfig
from bytelatent.pretrained.hf.settings import write_settings
from bytelatent.pretrained.locate import locate
from tests.helpers import column, fit, on_ranks

SMALL = (
    "model.dim=32 model.n_layers=2 model.n_heads=2 data.seq_len=32 data.global_batch_size=4 "
    "steps=8 distributed.compile=false data.load_async=false logging.freq=1 eval=none"
)
EXPERTS = "model.ffn_gated=true model.moe={n_experts:4,top_k:2,expert_dim:16}"


def fast_lm(*overrides):
    return bl.load_config(["+experiment=fast_lm", *" ".join(overrides).split()])


@pytest.mark.parametrize(
    ("depth", "dim", "heads", "tokens_per_step"),
    [(2, 128, 2, 2**12), (4, 256, 4, 2**15), (12, 768, 6, 2**19), (26, 1664, 13, 2**20)],
)
def test_the_rest_follows_from_the_depth(depth, dim, heads, tokens_per_step):
    config = fast_lm(f"model.n_layers={depth}")
    assert (config.model.dim, config.model.n_heads) == (dim, heads)
    assert config.data.global_batch_size * config.data.seq_len == tokens_per_step
    assert config.steps * tokens_per_step == pytest.approx(15 * 12 * depth * dim**2, rel=1e-3)
    assert config.model.window_of(depth - 1) is None


def test_what_is_given_stands_and_the_rest_follows_it():
    config = fast_lm("model.dim=160 steps=160 data.batch_size=4 data.seq_len=256")
    assert (config.model.n_heads, config.data.global_batch_size) == (2, 4)
    assert fast_lm("data.batch_size=2").data.global_batch_size == fast_lm().data.global_batch_size
    assert config.optim.lr == pytest.approx(0.007 * (128 / 160) ** 0.5, rel=0.01)
    assert fast_lm("optim.lr=0.5 name=derived").optim.lr == 0.5
    with pytest.raises(bl.UserError, match=r"model\.n_layers=deep must be a whole number"):
        fast_lm("model.n_layers=deep")


def test_a_billion_parameters_fit_eight_h100s():
    config = fast_lm("model.n_layers=26 model.vocab_size=32768")
    assert size_up(config, PlanConfig(world_size=8))["fits"]


def fit_each(configs):
    for config in configs:
        fit(config)


def test_a_run_resumes_exactly_and_on_another_layout(tmp_path):
    def config(name, *more):
        return fast_lm(SMALL, f"dump_dir={tmp_path / name}", *more)

    half = "stop.every_steps=4"
    fit_each([config("whole"), config("same", half), config("same"), config("experts", EXPERTS)])
    assert column(tmp_path / "same") == column(tmp_path / "whole")

    layouts = {axis: [f"distributed.{axis}_size=2"] for axis in ("tp", "pp")}
    layouts |= {"fsdp": [], "ep": ["distributed.ep_size=2", EXPERTS]}
    on_ranks(2, fit_each, [config(name, half, *more) for name, more in layouts.items()])
    for name, more in layouts.items():
        fit(config(name, *more[1:]))
        expected = column(tmp_path / ("experts" if name == "ep" else "whole"))
        assert column(tmp_path / name) == pytest.approx(expected, abs=1e-4), name

    model = bl.load(tmp_path / "whole")
    assert model.generate(["def"], max_new_tokens=5)
    with pytest.raises(bl.UserError, match=r"cannot have .*model\.smear=True.*apps\.eval"):
        write_settings(locate(str(tmp_path / "whole")).model)
    with pytest.raises(bl.UserError, match=r"optim\.roles"):
        fit(config("same", "optim.roles.embedding.optimizer=null resume.accept_changes=true"))


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    """The experiments that apps.train is handed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(quickstart.train, "main", lambda: None)

    def experiments_for(*arguments):
        monkeypatch.setattr(sys, "argv", ["quickstart", *arguments])
        quickstart.main()
        return [each.partition("=")[2] for each in sys.argv if "experiment=" in each]

    return experiments_for


def test_the_quickstart_takes_the_recipe_unless_another_is_meant(chosen):
    assert chosen() == chosen("--cfg", "steps=5") == ["first_model"]
    assert chosen("+experiment=debug") == ["debug"]
    assert chosen("optim.name=adamw") == chosen("--multirun", "seed=1,2") == []


def test_the_quickstart_goes_on_with_the_run_that_it_finds(chosen):
    short = [*SMALL.split(), "steps=1"]
    fit(bl.load_config(short))
    assert chosen() == []
    assert chosen("name=other") == ["first_model"]
    fit(bl.load_config(["+experiment=first_model", *short]))
    assert chosen() == chosen("dump_dir=runs/first_model") == ["first_model"]
    assert chosen("dump_dir=runs/quickstart") == []


def test_the_quickstart_keeps_to_its_own_run_under_another_optimizer(chosen):
    short = [*SMALL.split(), "steps=1", "optim=muon"]
    fit(bl.load_config(["+experiment=first_model", *short]))
    assert chosen("optim=muon") == chosen("dump_dir=runs/first_model") == ["first_model"]


def test_no_derived_value_depends_on_the_ranks():
    alone, together = (fast_lm(f"data.batch_size=4 launcher.gpus_per_node={n}") for n in (1, 8))
    assert (alone.steps, alone.optim, alone.data) == (together.steps, together.optim, together.data)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.roles.readout.optimizer=muon", "Muon is for the role hidden"),
        ("optim.roles.other.optimizer=lino", r"optim\.roles\.other\.optimizer: no"),
        ("optim.roles.hidden.beta2=0.9", r"optim\.roles\.hidden\.beta2 does nothing"),
        ("optim.roles.hidden.optimizer=adamw", r"keys of optim\.muon need"),
        ("optim.groups=[{match:embedding.*,options:{beta2:0.9}}]", "name its optimizer"),
        ("data.global_batch_size=null", "other keys follow it"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(overrides, message):
    with pytest.raises(bl.UserError, match=message):
        fast_lm(overrides)


def test_the_recipes_optimizers_can_go_on_with_a_tied_model(tmp_path):
    fit(bl.load_config([*SMALL.split(), "steps=1", f"dump_dir={tmp_path}/tied"]))
    assert fast_lm(f"init_from={tmp_path}/tied").model.weight_tying
