"""The MiniMax job, fp8 files, fine-tuning, and refusals."""

import json

import peft
import pytest
import torch
import torch.distributed as dist
import yaml
from safetensors.torch import load_file, save_file

import bytelatent as bl
from bytelatent.commands.model_commands import export
from bytelatent.config.commands import ExportCommand
from bytelatent.config.layouts import arrange
from bytelatent.core.errors import UserError
from bytelatent.core.shards import local_shard
from bytelatent.models.decoder import Decoder
from bytelatent.parallel.passes import parallelize
from bytelatent.parallel.world import World
from tests.helpers import column, fit, logits_of, on_ranks
from tests.planning.test_plan import plan
from tests.posttrain.runs import source, tiny
from tests.pretrained.families import TOKENS, assert_same_logits, random_model, reload

JOB = ["+experiment=minimax_m2_hellaswag", "init_from=null"]


def test_the_job_has_its_recipes_values(public_data):
    path = public_data.parent / "recipes/automodel_minimax_m2.5_hellaswag_pp.yaml"
    recipe, run = yaml.safe_load(path.read_text()), arrange(bl.load_config(JOB), 64)
    config, steps, theirs = run.config, recipe["step_scheduler"], recipe["distributed"]
    ours, optim, stages = config.distributed, config.optim, theirs["pipeline"]
    pairs = [
        (config.seed, recipe["seed"]),
        (config.launcher.nodes, recipe["ci"]["nodes"]),
        (config.epochs, steps["num_epochs"]),
        (config.data.global_batch_size, steps["global_batch_size"]),
        (config.data.batch_size, stages["pp_microbatch_size"]),
        (config.data.pad_to_multiple, recipe["dataloader"]["collate_fn"]["pad_seq_len_divisible"]),
        (config.checkpoint.dump.every, steps["ckpt_every_steps"]),
        (config.checkpoint.eval.every, steps["val_every_steps"]),
        *((getattr(ours, key), theirs[key]) for key in ("tp_size", "pp_size", "ep_size")),
        (ours.layers_per_stage, stages["layers_per_stage"]),
        (ours.round_stages, stages["round_virtual_stages_to_pp_multiple"]),
        (ours.timeout_minutes, recipe["dist_env"]["timeout_minutes"]),
        ([optim.beta1, optim.beta2], recipe["optimizer"]["betas"]),
        ([optim.lr, optim.epsilon], [float(recipe["optimizer"][key]) for key in ("lr", "eps")]),
        (optim.weight_decay, recipe["optimizer"]["weight_decay"]),
    ]
    assert [pair for pair in pairs if pair[0] != pair[1]] == []
    assert [len(stage.layers) for stage in run.pipeline.stages] == [3, 3, *[2] * 28]


@pytest.mark.parametrize(
    ("arguments", "total", "active"),
    [
        ("+experiment=minimax_m2_hellaswag", 228.7, 11.0),
        ("model=mixtral_8x7b", 46.7, 12.9),
        ("model=qwen2_moe_14b", 14.3, 2.7),
        ("model=qwen3_moe_30b", 30.5, 3.4),
        ("model=deepseek_v3", 671.0, 37.6),
    ],
)
def test_the_planner_counts_total_and_active_parameters(arguments, total, active):
    figures = plan(arguments)
    counts = [round(figures[key] / 1e9, 1) for key in ("parameters", "active_parameters")]
    assert counts == [total, active]


def build_the_first_rank(arguments):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
    run = arrange(bl.load_config(arguments), 64)
    world = World(torch.device("cpu"), 0, run.layout, host_group=dist.group.WORLD)
    with torch.device("meta"):
        model = Decoder(run.config.model)
    model.to_empty = lambda device: None
    parallelize(model, run.config.distributed, world, run.pipeline.stages_of(0).values())
    return {name: local_shard(p).shape for name, p in model.named_parameters()}


def test_the_first_rank_of_the_whole_job_builds():
    [shapes] = on_ranks(1, build_the_first_rank, JOB)
    assert shapes["layers.0.feed_forward.experts.up.weight"] == (8, 1536, 3072)
    assert shapes["layers.6.attention.query.weight"] == (6144 // 32, 3072)
    assert not any(name.startswith(("layers.3.", "output")) for name in shapes)
    planned = plan(*JOB)["memory_by_stage"][0]["weights"] * 2**30
    assert 4 * sum(shape.numel() for shape in shapes.values()) == planned


def test_the_job_fits_its_gpus():
    assert plan(*JOB)["fits"]


def test_fewer_experts_than_ranks_are_sharded_evenly():
    [shapes] = on_ranks(1, build_the_first_rank, ["+experiment=large_lm", "model=mixtral_8x7b"])
    assert shapes["layers.0.feed_forward.experts.up.weight"] == (8, 14336 // 64, 4096)


def test_overrides_of_a_pretrained_mixture_must_agree_with_it(tmp_path):
    random_model("deepseek_v3").save_pretrained(tmp_path)
    base = ["+experiment=debug", f"init_from={tmp_path}"]
    agreeing = bl.load_config([*base, "model.moe.top_k=3", "model.mla.kv_rank=20"])
    assert agreeing.model == bl.load_config(base).model
    with pytest.raises(UserError, match=r"has model\.moe\.top_k=3 \(not 2\)\. Take"):
        bl.load_config([*base, "model.moe.top_k=2"])


def test_preferences_refuse_routing_that_their_reference_lacks():
    with pytest.raises(UserError, match="would bias"):
        tiny("dpo", "unused", "model.moe.top_k=2 model.routing.capacity_factor=1")


def test_hellaswag_supervises_the_right_ending_and_nothing_else(tmp_path):
    row = {"ind": 4, "ctx": "A man sits. He", "endings": ["flies.", "stands up."], "label": "1"}
    settings = "data.tokenizer.name=bytes data.add_bos=false"
    config = tiny("minimax_m2_hellaswag", tmp_path / "run", settings, source(tmp_path, [row] * 8))
    with bl.Trainer(config) as trainer:
        batch, tokenizer = trainer._loop.source.next_update()[0], trainer._run.corpus.tokenizer
    assert tokenizer.decode(batch.tokens[0, : batch.lengths[0]].tolist()).startswith(
        "A man sits. Hestands up"
    )
    supervised = batch.targets[0][batch.loss_weights[0] > 0].tolist()
    assert supervised == tokenizer.encode_document("stands up.", False, False)


@pytest.fixture
def in_fp8(tmp_path):
    """A folder in blocks of 16 x 32, and one with the same weights multiplied out."""
    for name in ("fp8", "plain"):
        random_model("minimax_m2").save_pretrained(tmp_path / name)
    packed, plain = ({**load_file(tmp_path / "fp8/model.safetensors")} for _ in range(2))
    for name in [name for name in plain if "_proj" in name or ".experts." in name]:
        rows, columns = plain[name].shape
        scales = torch.rand(-(-rows // 16), -(-columns // 32)) / 50 + 0.01
        spread = torch.kron(scales, torch.ones(16, 32))[:rows, :columns]
        packed[name] = (plain[name] / spread).to(torch.float8_e4m3fn)
        packed[f"{name}_scale_inv"], plain[name] = scales, packed[name].float() * spread
    packed["model.layers.3.draft.weight"] = torch.ones(2)
    for name, tensors in (("fp8", packed), ("plain", plain)):
        save_file({key: t.clone() for key, t in tensors.items()}, tmp_path / name / "new")
        (tmp_path / name / "new").rename(tmp_path / name / "model.safetensors")
    edit(tmp_path / "fp8", quant_method="fp8", fmt="float8_e4m3fn", weight_block_size=[16, 32])
    return tmp_path / "fp8"


def edit(folder, **quantization):
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"] = quantization or None
    (folder / "config.json").write_text(json.dumps(settings))


def logits_in_halves(folder):
    return bl.load(folder, tp_size=2).logits(TOKENS)


def test_fp8_weights_are_multiplied_by_their_blocks_scales(in_fp8):
    assert_same_logits(ours := bl.load(in_fp8), reload(in_fp8.with_name("plain")))
    halves = on_ranks(2, logits_in_halves, in_fp8)[0]  # whose cuts fall within blocks
    torch.testing.assert_close(halves, ours.logits(TOKENS), rtol=0, atol=1e-4)


def test_fp8_weights_without_fitting_scales_are_refused(in_fp8):
    tensors = {name: t.clone() for name, t in load_file(in_fp8 / "model.safetensors").items()}
    del tensors["model.layers.1.block_sparse_moe.experts.5.w2.weight_scale_inv"]
    save_file(tensors, in_fp8 / "model.safetensors")
    with pytest.raises(UserError, match=r"experts\.5\.w2\.weight is in fp8, but its scales"):
        bl.load(in_fp8)
    edit(in_fp8, quant_method="fp8", weight_block_size=[128, 128])
    with pytest.raises(UserError, match="not one scale for each"):
        bl.load(in_fp8)
    edit(in_fp8)
    with pytest.raises(UserError, match="weight_block_size is missing"):
        bl.load(in_fp8)


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        (
            "model.moe.n_experts=6 distributed.ep_size=4",
            4,
            r"6 experts.*These do: 1, 2\.\n.*\n.*=2",
        ),
        ("model.moe.n_experts=8 distributed.ep_size=4", 2, r"the 2 rank\(s\)"),
        ("distributed.ep_size=2", 2, "the model has none"),
        ("model.moe.n_experts=8 eval.generator.ep_size=3", 1, r"eval\.generator\.ep_size=3"),
        ("model.moe={n_experts:4,top_k:5}", 1, "top_k=5 is more than model.moe.n_experts=4"),
        ("model.moe={top_k:3,n_groups:4}", 1, "more than the 2 experts in a token's groups"),
        ("model.moe.dense_layers=[9]", 1, "must stay below"),
        ("model.moe.first_dense=9", 1, "No layer has experts"),
        ("model.routing.z_loss=1", 1, "does nothing without experts"),
        ("model.moe.top_k=2 model.routing.bias_rate=1", 1, "no bias to move"),
        ("model.mla.rope_dim=64 model.n_kv_heads=null", 1, "leaves nothing of a head"),
    ],
)
def test_refusals(settings, ranks, message):
    with pytest.raises(UserError, match=message):
        arrange(bl.load_config(["+experiment=debug", *settings.split()]), ranks)


def tuned(folder, experiment, family, settings):
    random_model(family).save_pretrained(folder / "base")
    common = f"init_from={folder}/base data.tokenizer.name=bytes steps=3 optim.lr=1e-2"
    return tiny(experiment, folder / "run", f"{common} {settings}")


@pytest.mark.parametrize("more", ["", "lora.trained=[router] model.routing.bias_rate=0.05"])
def test_adapters_on_experts_merge_to_the_trained_model(more, tmp_path):
    settings = f"lora.rank=2 lora.targets=[experts,key,query,up] {more}"
    trainer = bl.Trainer(tuned(tmp_path, "sft", "deepseek_v3", settings))
    trainer.fit()
    live, merged = logits_of(trainer.model.eval(), TOKENS), bl.load(tmp_path / "run")
    assert trainer.model.blocks[1].feed_forward.experts.down.adapter.b.any()
    torch.testing.assert_close(merged.logits(TOKENS), live, rtol=0, atol=1e-4)
    with pytest.raises(UserError, match="merge=true"):
        export(ExportCommand(model_path=f"{tmp_path}/run", out=f"{tmp_path}/out", merge=False))


def test_an_adapter_on_latent_attention_loads_in_peft(tmp_path):
    fit(tuned(tmp_path, "sft", "deepseek_v3", "lora.rank=2 lora.targets=[query,value,out]"))
    export(ExportCommand(model_path=f"{tmp_path}/run", out=f"{tmp_path}/out", merge=False))
    theirs = peft.PeftModel.from_pretrained(reload(tmp_path / "base"), tmp_path / "out")
    assert_same_logits(bl.load(tmp_path / "run"), theirs)


def test_quantized_experts_merge_to_the_trained_model(tmp_path):
    settings = "lora={rank:2,quantize:nf4,block_size:16,targets:[experts]} steps=3"
    trainer = bl.Trainer(tiny("sft", tmp_path, f"{settings} model.moe.n_experts=4"))
    trainer.fit()
    live = logits_of(trainer.model.eval(), TOKENS)
    torch.testing.assert_close(bl.load(tmp_path).logits(TOKENS), live, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["sft", "dpo", "simpo", "orm", "prm", "grpo", "ppo"])
def test_post_training_gives_the_same_losses_with_split_experts(experiment, tmp_path, monkeypatch):
    monkeypatch.setenv("BYTELATENT_CACHE", str(tmp_path))
    (tmp_path / "reward.py").write_text(
        "def odd(prompt, completion, record):\n    return sum(map(ord, completion)) % 3\n"
    )
    settings = "lora.rank=2 lora.targets=[experts,out]" * (experiment in ("sft", "grpo"))
    split = "distributed.ep_size=2"
    if experiment in ("grpo", "ppo"):
        settings += f" objective.reward.function={tmp_path}/reward.py:odd"
        settings += " objective.rollout.max_new_tokens=6"
        split += " objective.rollout.ep_size=2"
    settings += " model.routing.balance_loss=0.1 optim.lr=1e-3"
    on_ranks(2, fit, tuned(tmp_path / "two", experiment, "minimax_m2", f"{settings} {split}"))
    fit(tuned(tmp_path / "one", experiment, "minimax_m2", settings))
    for name in ("loss", "grad_norm"):
        expected = pytest.approx(column(tmp_path / "one/run", name), rel=1e-4, abs=1e-4)
        assert column(tmp_path / "two/run", name) == expected
