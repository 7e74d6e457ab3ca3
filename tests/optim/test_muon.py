import pytest
import torch
import torch.distributed as dist

import bytelatent as bl
from bytelatent.optim import whole_matrices
from bytelatent.optim.orthogonalizing import orthogonalized
from tests.helpers import column, debug_config, fit, on_ranks, whole
from tests.parallel.layouts import config_of

MUON = "optim.name=muon optim.warmup=0"


def test_the_singular_values_come_near_one_and_the_directions_stay():
    matrices = torch.randn(3, 40, 24, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    rotated = left.mT @ orthogonalized(matrices, 5) @ right.mT
    values = rotated.diagonal(dim1=1, dim2=2)
    assert 0.65 < values.min() < values.max() < 1.2
    torch.testing.assert_close(rotated, values.diag_embed(), rtol=0, atol=1e-4)


def test_the_updates_are_those_of_torchs_muon_and_adamw(tmp_path):
    config = debug_config(tmp_path, *MUON.split(), "optim.scheduler=constant", "eval=none")
    with bl.Trainer(config) as trainer:
        ours = dict(trainer.model.named_parameters())
        start = {name: each.detach().clone() for name, each in ours.items()}
        theirs = {name: each.clone().requires_grad_() for name, each in start.items()}
        hidden = {name for name in ours if name.startswith("layers.") and "norm" not in name}
        settings = {"lr": config.optim.lr, "weight_decay": 0.1}
        optimizers = [
            torch.optim.Muon(
                [theirs[n] for n in hidden], adjust_lr_fn="match_rms_adamw", **settings
            ),
            torch.optim.AdamW(
                [theirs[n] for n in ours.keys() - hidden], betas=(0.9, 0.95), **settings
            ),
        ]
        for _ in range(3):
            trainer.step()
            for name, each in theirs.items():
                each.grad = ours[name].grad.clone()
            for optimizer in optimizers:
                optimizer.step()
    for name in ours:  # torch's Muon iterates in bf16
        bound = (0.1 if name in hidden else 1e-3) * (theirs[name] - start[name]).norm()
        assert (ours[name] - theirs[name]).norm() < bound, name


def outcomes(configs, most_elements=2**27):
    whole_matrices._ELEMENTS_IN_A_ROUND, found = most_elements, []
    for config in configs:
        with bl.Trainer(config) as trainer:
            losses = torch.tensor([trainer.step()["loss"] for _ in range(4)])
            found.append((losses, {n: whole(p) for n, p in trainer.model.named_parameters()}))
    return found


def assert_all_match(folder, ranks, cases, most_elements=2**27):
    def configs(name, layouts):
        return [
            config_of(folder / f"{name}{n}", m, f"{MUON} {x}") for n, (m, x) in enumerate(layouts)
        ]

    expected = outcomes(configs("alone", [(model, "") for model, _ in cases]))
    for actual in on_ranks(ranks, outcomes, configs("split", cases), most_elements):
        for (losses, weights), (their_losses, theirs) in zip(expected, actual, strict=True):
            torch.testing.assert_close(their_losses, losses, rtol=0, atol=1e-4)
            torch.testing.assert_close(theirs, {n: weights[n] for n in theirs}, rtol=0, atol=1e-4)


def test_two_ranks_update_as_one_process(tmp_path):
    assert_all_match(tmp_path, 2, [("llama", ""), ("llama", "tp_size=2"), ("minimax", "ep_size=2")])


@pytest.mark.slow
def test_combined_layouts_do_too_in_many_rounds(tmp_path):
    cases = [
        ("llama", x) for x in ("tp_size=2", "dp_replicate=2", "pp_size=2 offload_optimizer=true")
    ]
    cases += [("minimax", x) for x in ("", "ep_size=2", "ep_size=2 tp_size=2")]
    assert_all_match(tmp_path, 4, cases, most_elements=3000)


def count_exchanges(config):
    calls, exchange = [], dist.all_to_all_single
    dist.all_to_all_single = lambda *arguments: calls.append(exchange(*arguments))
    with bl.Trainer(config) as trainer:
        trainer.step()
    fit(config.model_copy(update={"stop": config.stop.model_copy(update={"every_steps": 2})}))
    return len(calls)


@pytest.mark.slow
def test_an_update_takes_two_collectives_and_resumes_on_another_layout(tmp_path):
    settings = [*MUON.split(), "steps=4", "eval=none", "data.load_async=false"]
    fit(debug_config(tmp_path / "whole", *settings))
    config = debug_config(tmp_path / "moved", *settings)
    assert on_ranks(2, count_exchanges, config) == [2 * 3] * 2
    fit(config)
    assert column(tmp_path / "moved") == pytest.approx(column(tmp_path / "whole"), abs=1e-4)
    with pytest.raises(bl.UserError, match=r"optim\.name: muon -> adamw"):
        fit(debug_config(tmp_path / "moved", *settings[1:], "resume.accept_changes=true"))


def test_a_skipped_update_changes_neither_weights_nor_momentum(tmp_path):
    with bl.Trainer(debug_config(tmp_path, *MUON.split(), "eval=none")) as trainer:
        trainer.step()
        before = {n: t.clone() for n, t in trainer._loop.tensors().items() if "guard" not in n}
        trainer.model.layers["1"].attention.key.weight.register_hook(lambda g: g * torch.nan)
        assert trainer.step()["skipped"] == 1
        assert all(torch.equal(trainer._loop.tensors()[name], t) for name, t in before.items())


def test_a_tied_head_is_scaled_instead_and_keeps_that_in_later_runs(tmp_path):
    tied = ["model.weight_tying=true", "steps=1", "eval=none"]
    fit(debug_config(tmp_path / "mup", *tied, "model.mup_base_dim=16"))
    later = debug_config(tmp_path / "later", f"init_from={tmp_path}/mup", *tied[1:], "optim.lr=0")
    fit(later)
    assert later.model.logit_scale == 16 / later.model.dim
    assert torch.equal(*(bl.load(tmp_path / x).logits([[1, 9]]) for x in ("mup", "later")))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_under_mup_updates_move_the_hidden_states_alike_at_any_width(tmp_path, optimizer):
    tokens = torch.tensor(
        [[4 + byte for byte in b"def width(self): return self.right - self.left"]]
    )

    def states(model):
        return model(tokens, torch.arange(tokens.shape[1])[None], lambda _, x: x.detach())

    def movement(dim, base):
        settings = f"optim.name={optimizer} optim.lr=1e-4 optim.warmup=0 model.mup_base_dim={base} "
        settings += f"model.dim={dim} model.n_heads={dim // 16} model.n_layers=2 eval=none "
        settings += "data.global_batch_size=2 data.load_async=false"
        with bl.Trainer(debug_config(tmp_path / f"{dim}{base}", *settings.split())) as trainer:
            before = states(trainer.model)
            trainer.step(), trainer.step()
            return (states(trainer.model) - before).std().item()

    narrow = movement(64, 64)
    assert 0.6 < movement(512, 64) / narrow < 1.5
    assert movement(512, "null") / narrow > 2.5
