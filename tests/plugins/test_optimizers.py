"""Registered optimizers and parameter groups, against torch's own in a plain loop."""

import copy

import pytest
import torch

import bytelatent as bl
from bytelatent.optim.schedule import learning_rate
from bytelatent.system.files import read_rows
from tests.helpers import column, debug_config, fit, on_ranks, whole
from tests.parallel.layouts import WITH_EXPERTS, spelt
from tests.plugins.files import plugin

SHORT = ["steps=6", "eval=none", "data.load_async=false", "model.n_layers=2"]
OPTIMIZERS = '''
bl.register_optimizer("torch_adamw")(torch.optim.AdamW)
bl.register_optimizer("unsaid_adafactor")(torch.optim.Adafactor)

@bl.register_optimizer("adafactor")
class Adafactor(torch.optim.Adafactor):
    needs_whole_matrices = True

@bl.register_optimizer("normalized")
class Normalized(torch.optim.Optimizer):
    """With its state in every odd place, and with a new tensor for each weight."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "total": 0.0})
        self.count = 0

    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["total"] += group["lr"]
            for p in group["params"]:
                past = self.state[p].setdefault("past", [None, (0, torch.zeros_like(p))])
                past[1] = (past[1][0] + 1, past[1][1] + p.grad / p.grad.norm())
                p.data = p.data - past[1][1] * group["total"] * past[1][0] / self.count**2

@bl.register_optimizer("noisy_and_global")
class NoisyAndGlobal(torch.optim.SGD):
    needs_whole_matrices = True

    def step(self):
        tensors = [p for group in self.param_groups for p in group["params"]]
        norm = sum(p.grad.norm() for p in tensors)
        for p in tensors:
            p.grad = (p.grad + torch.randn_like(p)) / norm
        super().step()

@bl.register_optimizer("whole_normalized")
class WholeNormalized(Normalized):
    needs_whole_matrices = only_hidden_matrices = True

    def step(self):
        assert all(p.ndim == 2 for group in self.param_groups for p in group["params"])
        super().step()
'''
GROUPS = (
    "optim.groups=[{match:layers.0.attention.query.*,frozen:true},"
    "{match:layers.0.*,lr_ratio:0.5,weight_decay:0.7},{match:*norm*,lr_ratio:3,weight_decay:0}]"
)


def config_of(folder, name, *settings):
    return debug_config(folder / name, plugin(folder, OPTIMIZERS), *SHORT, *settings)


@pytest.mark.parametrize(
    ("settings", "witness"),
    [
        ([], lambda groups: torch.optim.AdamW(groups, betas=(0.9, 0.95))),
        (
            ["optim.name=torch_adamw", "optim.options.betas=[0.8,0.9]"],
            lambda groups: torch.optim.AdamW(groups, betas=(0.8, 0.9)),
        ),
        (["optim.name=adafactor"], torch.optim.Adafactor),
    ],
)
def test_groups_train_as_torchs_own_do(settings, witness, tmp_path):
    config = config_of(tmp_path, "run", GROUPS, *settings)
    with bl.Trainer(config) as trainer:
        ours = dict(trainer.model.named_parameters())
        theirs = {name: copy.deepcopy(parameter) for name, parameter in ours.items()}
        groups = []
        for name, parameter in theirs.items():
            ratio, decay = (3, 0) if "norm" in name else (1, config.optim.weight_decay)
            ratio, decay = (0.5, 0.7) if name.startswith("layers.0.") else (ratio, decay)
            groups.append({"params": [parameter], "ratio": ratio, "weight_decay": decay})
        optimizer = witness(groups)
        for done in range(config.steps):
            trainer.step()
            for name, parameter in theirs.items():
                parameter.grad = ours[name].grad
            for group in optimizer.param_groups:
                group["lr"] = group["ratio"] * learning_rate(config.optim, done, config.steps)
            optimizer.step()
    assert [name for name in ours if ours[name].grad is None] == ["layers.0.attention.query.weight"]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def test_a_group_may_have_another_optimizer_or_other_options(tmp_path):
    def losses(name, *settings):
        fit(config_of(tmp_path, name, *settings))
        return column(tmp_path / name)

    expected = losses("all", "optim.beta1=0.5")
    assert expected != losses("plain")
    assert losses("options", "optim.groups=[{match:*,options:{beta1:0.5}}]") == expected
    other = "optim.groups=[{match:*,optimizer:torch_adamw,options:{betas:[0.5,0.95]}}]"
    assert losses("other", other) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["torch_adamw", "adafactor", "normalized", "whole_normalized"])
def test_any_state_resumes_bit_for_bit(name, tmp_path, capsys):
    fit(config_of(tmp_path, "whole", f"optim.name={name}"))
    for _ in range(2):
        fit(config_of(tmp_path, "parts", f"optim.name={name}", "stop.every_steps=3"))
    assert column(tmp_path / "parts") == column(tmp_path / "whole")
    assert "warning" not in capsys.readouterr().out


def fit_each(configs):
    for config in configs:
        fit(config)


@pytest.mark.parametrize(
    "cases",
    [
        [("torch_adamw", "tp_size=2"), ("adafactor", "dp_replicate=1"), ("experts", "ep_size=2")],
        pytest.param(
            [
                ("adafactor", "tp_size=2"),
                ("adafactor", "pp_size=2 model.weight_tying=true"),
                ("torch_adamw", "pp_size=2 model.weight_tying=true"),
                ("torch_adamw", "fsdp_type=no_shard"),
                ("experts", "dp_replicate=1"),
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_moves_between_one_rank_and_two(cases, tmp_path):
    def config(folder, name, layout, *more):
        settings = [f"optim.name={name}", GROUPS]
        if name == "experts":
            settings = ["optim.name=whole_normalized", WITH_EXPERTS["minimax"]]
        model = [each for each in layout.split() if each.startswith("model.")]
        return config_of(
            tmp_path, f"{folder}{cases.index((name, layout))}", *settings, *model, *more
        )

    fit_each(config("whole", *case) for case in cases)
    fit_each(config("parts", *case, "stop.every_steps=2") for case in cases)
    on_two = [config("parts", *case, "stop.every_steps=2", *spelt(case[1])) for case in cases]
    on_ranks(2, fit_each, on_two)
    fit_each(config("parts", *case) for case in cases)
    for number in range(len(cases)):
        expected = column(tmp_path / f"whole{number}")
        assert column(tmp_path / f"parts{number}") == pytest.approx(expected, abs=1e-5)


def start_and_say(configs):
    import contextlib
    import io

    said = []
    for config in configs:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            try:
                bl.Trainer(config).close()
            except bl.UserError as error:
                print(error)
        said.append(" ".join(printed.getvalue().split()))
    return said


def test_an_optimizer_that_needs_whole_matrices_and_does_not_say_so_is_found_out(tmp_path):
    names = ("unsaid_adafactor", "normalized", "torch_adamw", "noisy_and_global")
    configs = [config_of(tmp_path, name, f"optim.name={name}") for name in names]
    factored, normalized, elementwise, noisy = on_ranks(2, start_and_say, configs)[0]
    assert "keeps row_var in another shape" in factored
    assert "result depends on its layout. Set needs_whole_matrices" in normalized
    assert "layout" not in elementwise
    assert "draws random numbers" in noisy and "by what it sees of others" in noisy


def test_a_trainer_keeps_its_optimizer_when_another_takes_the_name(tmp_path):
    def trainer(name, base):
        source = f"@bl.register_optimizer('mine')\nclass Mine(torch.optim.{base}): pass"
        file = plugin(tmp_path, source, f"{name}.py")
        return bl.Trainer(debug_config(tmp_path / name, file, "optim.name=mine", *SHORT))

    with trainer("first", "AdamW") as first, trainer("second", "SGD"):
        first.step()
        assert "norm.weight.state.exp_avg" in first._loop.optimizer.tensors()


def test_a_refused_update_and_a_rollback_leave_the_optimizer_as_it_was(tmp_path):
    settings = ["optim.name=torch_adamw", "checkpoint.dump.every=2"]
    with bl.Trainer(
        config_of(tmp_path, "run", *settings, "optim.spikes.max_rollbacks=1")
    ) as trainer:
        trainer.step()
        before = {name: whole(p) for name, p in trainer.model.named_parameters()}
        with trainer.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan):
            assert trainer.step()["skipped"] == 1
        torch.testing.assert_close(dict(trainer.model.named_parameters()), before)
        trainer.step(), trainer.step(), trainer.step()  # Step 4 is saved.
        spoilt = iter([torch.nan])
        with trainer.model.norm.weight.register_hook(lambda gradient: gradient * next(spoilt, 1)):
            assert (trainer.step()["step"], trainer.step()["rollbacks"]) == (5, 1)
        state = trainer._loop.optimizer.tensors()
        assert state["norm.weight.state.step"] == 5  # Of six steps, one was skipped.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["optim.name=adafator"], "Did you mean adafactor"),
        (["optim.name=normalized", "optim.options.beta=1"], "optim.options.* does not fit"),
        (["optim.options.beta=1"], "for a registered optimizer"),
        (["optim.name=adafactor", "optim.moments_dtype=bf16"], "keeps its own state"),
        (["optim.groups=[{match:attention}]"], "attention matches no parameter"),
        (["optim.groups=[{match:*,frozen:true}]"], "freezes every parameter"),
        (["optim.groups=[{match:*,lr:1}]"], "optim.groups, entry 1, lr: Extra"),
        (["optim.groups=[{match:*,options:{beta:1}}]"], "adamw takes beta1, beta2, epsilon"),
        (["optim.groups=[{match:*,frozen:true,lr_ratio:2}]"], "lr_ratio does nothing"),
    ],
)
def test_a_wrong_setting_is_named(settings, message, tmp_path):
    with pytest.raises(bl.UserError, match=message):
        bl.Trainer(config_of(tmp_path, "run", *settings))


def test_a_resume_may_change_a_groups_rate_but_not_what_is_frozen(tmp_path):
    fit(config_of(tmp_path, "run", "stop.every_steps=2"))
    accepting = ["resume.accept_changes=true", "stop.every_steps=2"]
    with pytest.raises(bl.UserError, match=r"optim\.groups"):
        fit(config_of(tmp_path, "run", GROUPS, *accepting))
    fit(config_of(tmp_path, "run", "optim.groups=[{match:*norm*,lr_ratio:2}]", *accepting))
    [change] = read_rows(tmp_path / "run/changes.jsonl")
    assert (change["key"], change["new"][0]["lr_ratio"]) == ("optim.groups", 2)
