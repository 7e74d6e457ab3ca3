import math
import shutil

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import bytelatent as bl
from bytelatent.commands.planning import size_up
from bytelatent.commands.preparing import prepare
from bytelatent.config.commands import load_plan_command, load_prepare_command
from bytelatent.data import embedded
from bytelatent.pretrained.export import export
from bytelatent.pretrained.locate import locate
from tests.blt.conftest import TEXT, blt_run
from tests.helpers import column, losses_and_gradients, on_ranks, run_app, write_jsonl
from tests.posttrain.runs import first_step, source, tiny

SIZE = "model.blt.patcher.patch_size"


def outcomes(configs):
    return [losses_and_gradients(config, steps=4) for config in configs]


def assert_same(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=1e-4)
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=1e-5)


@pytest.mark.slow
def test_on_its_own_it_trains_the_same_entropy_model_and_losses_on_one_rank_and_two(tmp_path):
    layouts = ["", "distributed.tp_size=2 distributed.full_activation_checkpointing=true"]
    short = "patching.entropy_steps=10 data.load_async=false"
    configs = [
        tiny("blt_1b", tmp_path / str(n), f"{short} {each}") for n, each in enumerate(layouts)
    ]
    [expected] = outcomes([tiny("blt_1b", tmp_path / "alone", short)])
    assert all(gradient.abs().max() > 1e-5 for gradient in expected[1].values())
    for actual in on_ranks(2, outcomes, configs)[0]:
        assert_same(actual, expected)
    assert column(tmp_path / "0/entropy") == column(tmp_path / "alone/entropy")


@pytest.mark.slow
def test_other_layouts_train_the_same(tmp_path, entropy_model):
    layouts = ["distributed.tp_size=2", "distributed.selective_activation_checkpointing=true"]
    layouts += ["distributed.dp_replicate=2 distributed.offload_activations=true"]
    configs = [
        blt_run(tmp_path / str(n), entropy_model, "global", x) for n, x in enumerate(layouts)
    ]
    [expected] = outcomes([blt_run(tmp_path / "alone", entropy_model)])
    for actual in on_ranks(4, outcomes, configs)[0]:
        assert_same(actual, expected)


@pytest.mark.slow
def test_all_ranks_can_train_the_entropy_model(tmp_path):
    configs = [
        tiny("blt_1b", tmp_path / x, "patching.entropy_on_one_rank=false") for x in ("one", "two")
    ]
    outcomes(configs[:1]), on_ranks(2, outcomes, configs[1:])
    assert column(tmp_path / "two/entropy") == pytest.approx(
        column(tmp_path / "one/entropy"), abs=1e-3
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_compiled_it_trains_the_same_and_compiles_only_once(tmp_path, entropy_model):
    [expected] = outcomes([blt_run(tmp_path / "eager", entropy_model)])
    config = blt_run(tmp_path / "compiled", entropy_model, "global", "distributed.compile=true")
    with bl.Trainer(config) as trainer:
        rows = [trainer.step()]
        with torch.compiler.set_stance("fail_on_recompile"):
            rows += [trainer.step() for _ in range(3)]
    torch.compiler.reset()
    assert len({row["patches/size"] for row in rows}) > 2
    assert [row["loss"] for row in rows] == pytest.approx(expected[0][:, 0].tolist(), abs=1e-4)


def sample(folder, options):
    model = bl.load(folder, **options)
    return model.generate([TEXT, "a"], seed=0, temperature=1.0, max_new_tokens=12)


@pytest.mark.slow
def test_a_sharded_model_samples_the_same(imported):
    for options in ({"tp_size": 2}, {"fsdp_type": "full_shard"}):
        assert on_ranks(2, sample, imported, options) == [sample(imported, {})] * 2


def test_a_resume_is_exact_and_needs_only_the_checkpoint(tmp_path, entropy_model):
    copy = shutil.copytree(entropy_model, tmp_path / "entropy")
    bl.Trainer(blt_run(tmp_path / "whole", copy, "global", "steps=4")).fit()
    config = blt_run(tmp_path / "parts", copy, "global", "steps=4 stop.every_steps=2")
    bl.Trainer(config).fit()
    shutil.rmtree(copy)
    with pytest.raises(bl.UserError, match=r"another model(.|\n)*blt.patcher.threshold"):
        bl.Trainer(blt_run(tmp_path / "parts", copy, "global", "model.blt.patcher.threshold=1"))
    bl.Trainer(config).fit()
    assert column(tmp_path / "parts") == column(tmp_path / "whole")
    held = bl.load(tmp_path / "parts")._decoder.entropy.state_dict()
    torch.testing.assert_close(held, bl.load(entropy_model)._decoder.state_dict(), rtol=0, atol=0)


def test_bytes_that_find_no_room_are_counted(tmp_path, capsys):
    settings = "patching.max_patches=10 data.doc_masking=false"
    row, _, _ = first_step(blt_run(tmp_path, None, "static", settings))
    assert row["patches/overflow"] == pytest.approx((128 - 29) / 128)
    assert row["patches/size"] == pytest.approx(128 / 44)
    assert "Raise patching.max_patches" in capsys.readouterr().out


def test_the_entropy_models_run_waits_for_the_checks_and_heeds_the_time_limit(tmp_path):
    with pytest.raises(bl.UserError, match=r"lora\.targets names none"):
        bl.Trainer(tiny("blt_1b", tmp_path, "lora={rank:2,save_base:true,targets:[experts]}"))
    assert not (tmp_path / "entropy").exists()
    with pytest.raises(bl.UserError, match="The same command goes on"):
        bl.Trainer(tiny("blt_1b", tmp_path, "stop.after_minutes=1e-9"))
    assert column(tmp_path / "entropy", "step") == [1]


def test_an_export_keeps_the_patch_size_and_a_later_run_may_set_it(tmp_path, entropy_model):
    bl.Trainer(blt_run(tmp_path / "run", entropy_model, "global", "steps=1", f"{SIZE}=2")).fit()
    export(locate(tmp_path / "run"), tmp_path / "out", "fp32", 1e9, check=False)
    for settings, size in (("", 2), (f"{SIZE}=3", 3)):
        config = tiny("sft", tmp_path / "next", f"init_from={tmp_path}/out {settings}")
        assert config.model.blt.patcher.patch_size == size


def test_sft_gives_the_same_loss_packed_or_not(imported, tmp_path):
    records = [{"prompt": TEXT[: 3 + n], "completion": TEXT[20 : 30 + n]} for n in range(4)]

    def loss(name, settings):
        settings += f" init_from={imported} data.batch_size=1 patching.max_patches=128"
        return first_step(tiny("sft", tmp_path / name, settings, source(tmp_path, records)))[0][
            "loss"
        ]

    apart = loss("apart", "data.packing=false data.global_batch_size=4")
    assert loss("packed", "data.global_batch_size=1") == pytest.approx(apart, abs=1e-5)


def test_lora_leaves_the_entropy_model_alone(imported, tmp_path):
    bl.Trainer(tiny("sft", tmp_path, f"init_from={imported} lora.rank=2 steps=2")).fit()
    before, after = (bl.load(each)._decoder.state_dict() for each in (imported, tmp_path))
    moved = {
        name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])
    }
    assert moved == {"encoder", "pooling", "latent", "readings", "layers"}


def test_any_bytes_are_trained_on_and_scored(tmp_path, entropy_model):
    contents = {"a": b"\xff\xfe\x80\r\n" * 9, "b": b"\0" * 99, "c": b"", "d": b"a" * 2**20}
    contents["e.val"] = b"\x1f\x8b\0\xff" * 99
    for name, content in contents.items():
        (tmp_path / f"{name}.txt").write_bytes(content)
    settings = f"steps=2 data.text_unit=bytes data.sources={{{tmp_path}:1}} eval.harness.tasks=[]"
    settings += " model.blt.patcher.threshold=3"
    run = bl.Trainer(blt_run(tmp_path / ".run", entropy_model, "global", settings)).fit()
    nats, bits = run.evals["value"]
    assert run.metrics["loss"].notna().all()
    assert bits == pytest.approx(nats * 397 / 396 / math.log(2))


def prepared(folder, *arguments):
    texts = [text[:90] for text in embedded.texts("python_code", "*.val.*")[:200] if text.isascii()]
    if not (file := folder / "texts.jsonl").exists():
        write_jsonl(file, texts)
    prepare(load_prepare_command([f"sources=[{file}]", f"root_dir={folder}/out", *arguments]))
    return f"data.sources={{{folder}/out/texts:1}}"


def test_patches_made_ahead_are_those_of_the_model(tmp_path, entropy_model):
    data = prepared(tmp_path, f"entropy_model={entropy_model}")
    config = blt_run(tmp_path / "run", entropy_model, "global", f"steps=2 {data} eval.prompts=[]")
    with bl.Trainer(config) as trainer:
        batch, calls = trainer._loop.source.next_update()[0], []
        trainer.model.entropy.register_forward_hook(lambda *_: calls.append(None))
        assert trainer.step()["patches/size"] == pytest.approx(4.5, rel=0.2) and not calls
        patcher = trainer.model.patcher
        ends = patcher.ends(patcher.of_row(batch.tokens[:1], batch.segment_ids[:1]))
    assert torch.equal(batch.model_inputs["ends"][0], ends)
    assert bl.Trainer(tiny("blt_entropy", tmp_path / "plain", f"steps=1 {data}")).fit()


def test_patches_of_another_model_or_threshold_are_refused(tmp_path, entropy_model, imported):
    data = prepared(tmp_path, f"entropy_model={entropy_model}", "patcher.threshold=3")
    for model, rule, settings, message in [
        (entropy_model, "global", "model.blt.patcher.threshold=2", "patcher.threshold=3.0"),
        (entropy_model, "space", "", "patcher.rule=global"),
        (imported, "global", "", "another entropy model"),
        ("null", "global", "", "Set patching.entropy_model"),
        (entropy_model, "global", "data.sources.python_docs=1", "not patched alike"),
    ]:
        with pytest.raises(bl.UserError, match=message):
            bl.Trainer(blt_run(tmp_path / "run", model, rule, f"{data} {settings}"))
    with pytest.raises(bl.UserError, match="patched with another entropy model"):
        prepared(tmp_path, f"entropy_model={imported}", "patcher.threshold=3")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.blt.patcher.patch_size=500", "No threshold gives patches of 500"),
        ("model.blt.patcher.rule=static", "whole patcher.patch_size"),
        ("model.blt.latent.n_heads=5", "In model.blt.latent: model.n_heads=5"),
        ("lora.rank=2", "patcher unsaved"),
        ("objective=dpo", "next_token or sft"),
    ],
)
def test_impossible_runs_are_refused(tmp_path, entropy_model, settings, message):
    with pytest.raises(bl.UserError, match=message):
        bl.Trainer(blt_run(tmp_path, entropy_model, "global", settings))


def test_an_entropy_model_of_another_kind_is_refused(tmp_path):
    for name, settings, message in [
        ("tied", "model.weight_tying=true", "plain Llama.*weight_tying=True"),
        ("bpe", "data.tokenizer={name:tiktoken,path:'embedded://bpe-1792'}", "does not read bytes"),
    ]:
        bl.Trainer(tiny("blt_entropy", tmp_path / name, f"steps=1 {settings}")).fit()
        with pytest.raises(bl.UserError, match=message):
            bl.Trainer(blt_run(tmp_path / "run", tmp_path / name))


def test_the_flops_are_those_that_torch_counts(tmp_path):
    with bl.Trainer(blt_run(tmp_path, None, "static", "data.doc_masking=false")) as trainer:
        with FlopCounterMode(display=False) as counter:
            tokens = trainer.step()["tokens"]
        # torch does not count attention on a CPU, which a row of one byte all but lacks.
        assert trainer.model.flops_per_token(1) == pytest.approx(
            counter.get_total_flops() / tokens, rel=0.03
        )


def test_the_full_size_is_planned():
    figures = size_up(*load_plan_command(["+experiment=blt_1b", "world_size=64"]))
    hashed = 6 * 500_002 * 1024
    assert round((figures["parameters"] - hashed) / 1e7) == 146 and figures["fits"]


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["blt_entropy", "blt_1b"])
def test_the_commands_train_evaluate_generate_and_draw(tmp_path, experiment):
    run_app("train", f"+experiment={experiment}", "+scale=tiny", f"dump_dir={tmp_path}")
    assert {"bits_per_byte", "acc", "exact_match"} <= set(bl.Run(tmp_path).evals["metric"])
    options = ["prompt=def f(x):", "max_new_tokens=9", f"patches_out={tmp_path}/patches.png"]
    assert run_app("generate", f"model_path={tmp_path}", *options).stdout.startswith("def f(x):")
    assert (tmp_path / "patches.png").read_bytes().startswith(b"\x89PNG")
    assert locate(tmp_path).manifest.tokenizer == "bytes"
