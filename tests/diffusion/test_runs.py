import io

import pytest
import torch
from rich.console import Console

import bytelatent as bl
from bytelatent.commands.planning import size_up
from bytelatent.config.commands import load_plan_command
from bytelatent.pretrained.export import export
from bytelatent.pretrained.locate import locate
from bytelatent.reporting.streams import show_stream
from tests.helpers import column, on_ranks, run_app, whole
from tests.posttrain.runs import tiny
from tests.pretrained.families import random_model

RECIPE, PROMPTS = (
    "diffusion_gemma_gsm8k",
    ["What is 3 + 4?", "Hi", "A much longer prompt than that"],
)
EVALUATED = "steps=5 eval.validation.max_steps=5 eval.generator.max_tokens=24"


def outcomes(configs):
    found = []
    for config in configs:
        with bl.Trainer(config) as trainer:
            losses = [trainer.step()["loss"] for _ in range(config.steps)]
            learning = ((n, p) for n, p in trainer.model.named_parameters() if p.requires_grad)
            gradients = {name: whole(parameter.grad) for name, parameter in learning}
        torch.distributed.barrier() if torch.distributed.is_initialized() else None
        figures = bl.Run(config.dump_dir).evals["value"].tolist()
        found.append((torch.tensor(losses + figures), gradients))
    return found


def assert_layouts_match(folder, ranks, layouts, model=""):
    def config(number, layout):
        settings = f"{EVALUATED} data.batch_size=1 optim.lr=1e-4 {model} {layout}"
        return tiny(RECIPE, folder / str(number), settings)

    [(figures, gradients)] = outcomes([config("alone", "")])
    assert len(figures) == 9 and all(each.abs().max() > 0 for each in gradients.values())
    for actual in on_ranks(ranks, outcomes, list(map(config, range(9), layouts)))[0]:
        torch.testing.assert_close(actual[0], figures, rtol=0, atol=1e-4)
        torch.testing.assert_close(actual[1], gradients, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_fsdp_with_split_experts_trains_and_validates_as_one_process(tmp_path):
    sharded = "eval.generator.ep_size=2 eval.generator.fsdp_type=full_shard"
    assert_layouts_match(tmp_path, 4, [f"distributed.ep_size=2 {sharded}"])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["", "model.diffusion={corruption:masked,canvas_marker:offset}"])
@pytest.mark.exhaustive
def test_other_layouts_do_too(tmp_path, model):
    plain = "distributed.full_activation_checkpointing=false"
    layouts = [plain, "distributed.tp_size=2 eval.generator.tp_size=2", "distributed.ep_size=2"]
    layouts += ["distributed.compile=true data.pad_to_multiple=64"] * (not model)
    assert_layouts_match(tmp_path, 2, layouts, model)


def test_a_resume_is_exact(tmp_path):
    bl.Trainer(tiny(RECIPE, tmp_path / "whole", "steps=5")).fit()
    for _ in range(2):
        bl.Trainer(tiny(RECIPE, tmp_path / "parts", "steps=5 stop.every_steps=3")).fit()
    for name in ("loss", "grad_norm"):
        assert column(tmp_path / "parts", name) == column(tmp_path / "whole", name)
    assert len(column(tmp_path / "parts")) == 5


@pytest.mark.parametrize("settings", ["", "model.diffusion.corruption=masked lora.rank=4"])
def test_an_ordinary_decoder_becomes_a_denoiser(tmp_path, settings):
    random_model("llama").save_pretrained(tmp_path / "llama")
    start = f"init_from={tmp_path}/llama data.tokenizer.name=bytes optim.lr=1e-2 {settings}"
    bl.Trainer(tiny("block_diffusion", tmp_path / "run", start)).fit()
    losses, model = column(tmp_path / "run", "denoising"), bl.load(tmp_path / "run")
    assert sum(losses[-3:]) < sum(losses[:3])
    options = {"seed": 1, "max_new_tokens": 10, "denoising": {"steps": 6}, "temperature": 2.0}
    together = model.generate(PROMPTS, **options)
    apart = bl.load(tmp_path / "run", max_tokens=1).generate(PROMPTS, **options)
    assert any(together) and together == apart
    assert "".join(model.stream(PROMPTS[0], **options)) == together[0]
    with pytest.raises(bl.UserError, match=r"cannot have model\.diffusion"):
        export(locate(tmp_path / "run"), tmp_path / "out", "fp32", 1e9, check=False)


def sample(folder, options):
    return bl.load(folder, **options).generate(
        PROMPTS, seed=0, max_new_tokens=12, denoising={"steps": 3}
    )


@pytest.mark.slow
def test_a_sharded_model_samples_the_same(gemma):
    for options in ({"tp_size": 2}, {"ep_size": 2}):
        assert on_ranks(2, sample, gemma, options) == [sample(gemma, {})] * 2


def test_the_harness_runs_generation_and_refuses_likelihoods(gemma, tmp_path):
    model = bl.load(gemma)
    assert list(model.evaluate(["python_code_line_end"], limit=2)["metric"]) == ["exact_match"]
    with pytest.raises(bl.UserError, match=r"python_docs_next_word: .*no log-likelihood"):
        model.evaluate(["python_docs_next_word"], limit=2)
    with pytest.raises(bl.UserError, match=r"piqa: .*no log-likelihood.*gsm8k"):
        bl.Trainer(tiny(RECIPE, tmp_path, "eval.harness.tasks=[piqa]"))
    with pytest.raises(bl.UserError, match="Leave out top_k"):
        model.generate(["a"], top_k=3)


def test_a_terminal_shows_the_canvas_converge(gemma, capsys):
    screen, model = Console(file=io.StringIO(), force_terminal=True), bl.load(gemma)
    options = {"seed": 0, "max_new_tokens": 16, "denoising": {"steps": 4}}
    show_stream(lambda **more: model.stream("[b]Hi", **options, **more), "[b]Hi", screen)
    assert screen.file.getvalue().count("[b]Hi") >= 8
    assert capsys.readouterr().out == f"[b]Hi{model.generate(['[b]Hi'], **options)[0]}\n"


@pytest.mark.slow
def test_the_command_generates(gemma):
    arguments = ["prompt=Hi", "seed=0", "max_new_tokens=9", "denoising.steps=2", "show_canvas=true"]
    [text] = bl.load(gemma).generate(["Hi"], seed=0, max_new_tokens=9, denoising={"steps": 2})
    assert run_app("generate", f"model_path={gemma}", *arguments).stdout == f"Hi{text}\n".replace(
        "\r", "\n"
    )


def test_the_recipe_has_the_published_size_and_fits_its_gpus():
    figures = size_up(*load_plan_command([f"+experiment={RECIPE}"]))
    assert (round(figures["parameters"] / 1e9), round(figures["active_parameters"] / 1e9)) == (
        25,
        4,
    )
    assert figures["fits"] and figures["layout"] == "FSDP 8, with EP 8"
