import pytest
import torch

import bytelatent as bl
from bytelatent.generation.scoring import Request, score
from bytelatent.system.plugins import load_plugins
from tests.helpers import (
    assert_same_training,
    debug_config,
    fit,
    logits_of,
    losses_and_gradients,
    on_ranks,
    random_decoder,
    run_app,
)
from tests.plugins.files import plugin
from tests.posttrain.runs import tiny

CONVOLUTION = """
@bl.register_part("conv")
class Conv(bl.Mixer):
    parallel_axes = ("tensor", "pipeline", "context", "expert")

    def __init__(self, config, layer, gain=1.0):
        super().__init__(config, layer)
        self.conv = nn.Conv1d(config.dim, config.dim, 2, groups=config.dim)
        self.out = nn.Linear(config.dim, config.dim)
        self.twin = nn.Parameter(self.out.bias.detach().clone())
        self.register_buffer("gain", torch.tensor(gain), persistent=False)

    def forward(self, x, starts, state):
        last = x.new_zeros(len(x), 1, x.shape[2]) if state is None else state["last"]
        before = torch.cat([last, x[:, :-1]], 1) * ~starts[..., None]
        pairs = torch.stack([before, x], -1).flatten(0, 1)
        y = self.conv(pairs).view(x.shape)
        return self.gain * self.out(y) + self.twin, {"last": x[:, -1:]}
"""
HYBRID = "model.mixers=[conv,attention]"


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("torch.cat([last, x[:, :-1]], 1)", "x.roll(-1, 1)", "not causal"),
        (" * ~starts[..., None]", "", "leaks across a document's start"),
        ("x[:, -1:]}", "x[:, :1]}", "step by step differs from all at once"),
        ("self.out(y)", "self.out(y - x.mean(0))", "mixes rows"),
        ("self.out(y)", "self.out(y + self.training * x.roll(-1, 1))", "training mode, it is not"),
        ("self.out(y)", "self.out(y + (self.layer == 2) * x.roll(-1, 1))", "not causal"),
        ("x[:, -1:]}", "x[:, -1:], 'count': 1}", "tensors that have the rows first"),
        (', {"last": x[:, -1:]}', "", "must return a pair"),
        ("self.out.bias.detach().clone()", "torch.ones(())", r"the shape \[1\]"),
        ("nn.Parameter(self.out.bias.detach().clone())", "torch.ones(1)", "use register_buffer"),
        ("self.twin", "self.initial", "Rename yours"),
    ],
)
def test_a_broken_mixer_is_refused_with_its_fault(old, new, fault, tmp_path):
    assert old in CONVOLUTION
    file = plugin(tmp_path, CONVOLUTION.replace(old, new))
    with pytest.raises(bl.UserError, match=fault):
        bl.Trainer(debug_config(tmp_path / "run", file, HYBRID))
    assert not (tmp_path / "run").exists()


def test_an_output_that_starts_at_zero_hides_no_leak(tmp_path):
    source = CONVOLUTION.replace(" * ~starts[..., None]", "")
    source = source.replace("self.twin =", "nn.init.zeros_(self.out.weight); self.twin =")
    with pytest.raises(bl.UserError, match="leaks"):
        bl.Trainer(debug_config(tmp_path / "run", plugin(tmp_path, source), HYBRID))


def test_a_convolution_that_starts_as_the_identity_hides_no_future(tmp_path):
    source = """
@bl.register_part("conv")
class Centred(bl.Mixer):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.share = layer / (config.n_layers - 1)
        self.conv = nn.Conv1d(config.dim, config.dim, 3, padding=1)
        nn.init.dirac_(self.conv.weight)

    def forward(self, x, starts, state):
        return self.conv(x.mT).mT, None
"""
    with pytest.raises(bl.UserError, match="not causal"):
        bl.Trainer(debug_config(tmp_path / "run", plugin(tmp_path, source), HYBRID))


def test_a_mixer_with_dropout_passes(tmp_path):
    source = CONVOLUTION.replace("self.out(y)", "F.dropout(self.out(y), 0.5, self.training)")
    with bl.Trainer(debug_config(tmp_path / "run", plugin(tmp_path, source), HYBRID)) as trainer:
        assert trainer.step()["step"] == 1


def test_an_attention_of_the_first_release_may_share_modules_and_hold_plain_tensors(tmp_path):
    source = """
@bl.register_part("tied")
class Tied(bl.Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.value, self.unused = self.key, torch.ones(3)
"""
    config = debug_config(tmp_path / "run", plugin(tmp_path, source), "model.attention_part=tied")
    with bl.Trainer(config) as trainer:
        assert trainer.step()["grad_norm"] > 0


def test_an_attention_that_mixes_by_itself_is_warned_of(tmp_path, capsys):
    source = """
@bl.register_part("smeared")
class Smeared(bl.Attention):
    def forward(self, x, *others):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)), *others)
"""
    file = plugin(tmp_path, source)
    bl.Trainer(debug_config(tmp_path / "run", file, "model.attention_part=smeared")).close()
    assert "smeared fails its self-check: it leaks" in " ".join(capsys.readouterr().out.split())
    with pytest.raises(bl.UserError, match="leaks"):
        bl.Trainer(debug_config(tmp_path / "run", file, "model.mixers=[smeared,attention]"))


def test_a_mixer_starts_as_its_constructor_says_and_takes_its_options(tmp_path):
    settings = [plugin(tmp_path, CONVOLUTION), HYBRID, "model.part_options.conv.gain=0.5"]
    with bl.Trainer(debug_config(tmp_path / "run", *settings, "probe_freq=1")) as trainer:
        first, second = (trainer.model.layers[n].mixer for n in "02")
        assert torch.equal(first.twin, first.out.bias) and first.gain == 0.5
        assert 0.6 < first.conv.weight.abs().max() <= 2**-0.5  # torch's own bound for two inputs
        assert not torch.equal(first.conv.weight, second.conv.weight)
        assert not hasattr(trainer.model.layers["1"], "mixer")
        trainer.step()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.mixers=[cnov]"], "Did you mean conv"),
        ([HYBRID, "model.part_options.conv.gian=2"], "part_options.conv does not fit.*gian"),
        (["model.part_options.conv.gain=2"], "no part of this model"),
        ([HYBRID, "model.kv_share_factor=2"], "needs model.kv_share_factor=null"),
    ],
)
def test_a_wrong_setting_is_named(settings, message, tmp_path):
    with pytest.raises(bl.UserError, match=message):
        bl.Trainer(debug_config(tmp_path / "run", plugin(tmp_path, CONVOLUTION), *settings))


@pytest.mark.parametrize(("key", "axis"), [("tp_size", "tensor"), ("cp_size", "context")])
def test_an_axis_that_a_mixer_does_not_state_is_refused_by_name(key, axis, tmp_path):
    file = plugin(tmp_path, CONVOLUTION.replace("parallel_axes", "_"))
    config = debug_config(
        tmp_path, file, HYBRID, f"distributed.{key}=2", "launcher.gpus_per_node=2"
    )
    with pytest.raises(bl.UserError, match=f"the mixer conv does not support {axis}"):
        bl.launch(config)


def train_each(configs):
    return [losses_and_gradients(config, steps=3) for config in configs]


@pytest.mark.parametrize(
    "layouts",
    [
        ["dp_replicate=1", "tp_size=2", "cp_size=2", "full_activation_checkpointing=true"],
        pytest.param(
            ["pp_size=2", "compile=true", "selective_activation_checkpointing=true"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_layout_trains_a_mixer_as_one_process_does(layouts, tmp_path):
    settings = [plugin(tmp_path, CONVOLUTION), HYBRID, "optim.name=muon", "eval=none"]
    losses, gradients = losses_and_gradients(debug_config(tmp_path / "one", *settings), steps=3)
    configs = [
        debug_config(tmp_path / str(number), *settings, f"distributed.{layout}")
        for number, layout in enumerate(layouts)
    ]
    for found in on_ranks(2, train_each, configs)[0]:
        assert_same_training(found, (losses, {name: gradients[name] for name in found[1]}))


SPLIT = """
@bl.register_part("conv")
class Split(bl.Mixer):
    parallel_axes = ("tensor", "context")
    splits_heads = True

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.up, self.down = (nn.Linear(config.dim, config.dim, bias=False) for _ in range(2))
        self.up.shard_dims, self.down.shard_dims = {"weight": 0}, {"weight": 1}

    def forward(self, x, starts, state):
        y = self.context.to_heads(self.up(x))
        last = torch.zeros_like(y[:, :1]) if state is None else state
        before = torch.cat([last, y[:, :-1]], 1) * ~starts[..., None]
        return self.down(self.context.to_tokens(y * before)), y[:, -1:]
"""


@pytest.mark.slow
def test_a_mixer_of_ones_own_can_share_out_its_heads(tmp_path):
    settings = [plugin(tmp_path, SPLIT), HYBRID, "eval=none"]
    expected = losses_and_gradients(debug_config(tmp_path / "one", *settings), steps=3)
    configs = [debug_config(tmp_path / x, *settings, f"distributed.{x}p_size=2") for x in "tc"]
    for found in on_ranks(2, train_each, configs)[0]:
        assert_same_training(found, expected)


def test_branches_and_shared_contexts_get_each_texts_own_logits(tmp_path):
    plugin(tmp_path, CONVOLUTION)
    load_plugins([tmp_path / "idea.py"])
    model = random_decoder(mixers=["conv", "attention"])
    prefix, first, second = [5, 6, 7], [8, 9], [10, 11, 12]
    alone = [logits_of(model, torch.tensor([prefix + side]))[0] for side in (first, second)]

    masks = {"branch_ids": torch.tensor([2 * [0, 0, 0, 1, 1, 2, 2, 2]])}
    masks["segment_ids"] = torch.tensor([8 * [1] + 8 * [2]])
    positions = torch.tensor([2 * [0, 1, 2, 3, 4, 3, 4, 5]])
    together = logits_of(model, torch.tensor([2 * (prefix + first + second)]), positions, **masks)
    torch.testing.assert_close(together[0], torch.cat(2 * [alone[0], alone[1][3:]]))

    requests = [Request(tuple(prefix), (n, n + 1, n + 2)) for n in (20, 30, 40)]
    one_by_one = [score(model, [request], 999)[0].log_prob for request in requests]
    assert [each.log_prob for each in score(model, requests, 999)] == pytest.approx(one_by_one)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["dpo", "grpo"])
def test_a_mixer_takes_part_in_post_training(experiment, tmp_path):
    config = tiny(experiment, tmp_path / "run", "steps=2", plugin(tmp_path, CONVOLUTION), HYBRID)
    assert list(bl.Trainer(config).fit().metrics["step"]) == [1, 2]


@pytest.mark.slow
def test_the_plan_counts_a_mixer_and_an_export_is_refused(tmp_path):
    file = plugin(tmp_path, CONVOLUTION)
    assert "Parameters" in run_app("plan", "+experiment=debug", file, HYBRID).stdout
    fit(debug_config(tmp_path / "run", file, HYBRID, "steps=1"))
    paths = f"model_path={tmp_path / 'run'}", f"out={tmp_path / 'out'}"
    assert "mixers" in run_app("export", *paths, file, status=2).stderr
