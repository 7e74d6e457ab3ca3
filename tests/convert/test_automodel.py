import json

import pytest
import torch
import transformers
import yaml

import bytelatent as bl
from bytelatent.convert.conversion import Refusal, convert
from bytelatent.data.chat import with_template
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.models.building import parameter_shapes

SQUAD = {"_target_": "llm.squad.make_squad_dataset", "dataset_name": "rajpurkar/squad"}
CHATS = {"_target_": "datasets.ChatDataset", "path_or_dataset_id": "data/chats.jsonl"}
RANDOM = {"_target_": "mock.MockIterableDataset", "seq_len": 512, "num_samples": 9}
TOKENS = {"_target_": "llm.MegatronPretraining", "paths": "corpus/web_text_document"}
DISTILLATION = "KnowledgeDistillationRecipeForNextTokenPrediction"


def pretrained(name, **keys):
    target = "nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained"
    return {"_target_": target, "pretrained_model_name_or_path": name, **keys}


def from_config(**config):
    return {"_target_": "nemo_automodel.NeMoAutoModelForCausalLM.from_config", "config": config}


def recipe(**sections):
    usual = {
        "step_scheduler": {"global_batch_size": 16, "max_steps": 50},
        "model": pretrained("Qwen/Qwen2.5-7B"),
        "dataset": CHATS,
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-4},
    }
    return yaml.safe_dump(usual | sections)


def tiny_trainer(out, *overrides):
    place = f"dump_dir={out.parent / 'run'}"
    return bl.Trainer(bl.load_config([f"+experiment={out}", "+scale=tiny", place, *overrides]))


def test_absent_keys_get_automodels_defaults(converted, out):
    config = converted(recipe())
    assert (config.optim.scheduler, config.optim.weight_decay) == ("constant", 0.01)
    assert (config.objective.name, config.data.sources) == ("sft", {"data/chats.jsonl": 1})
    assert config.data.shuffle and config.checkpoint.dump.every == 100
    assert "init_from: Qwen/Qwen2.5-7B" in out.read_text()
    optim = converted(recipe(lr_scheduler={"lr_decay_style": "cosine"})).optim
    assert (optim.warmup, optim.lr_min_ratio) == (5, 0.01)


def test_keys_that_pad_log_or_tune_a_kernel_change_nothing(converted):
    idle = {
        "dataset": CHATS | {"pad_to_max_length": False, "padding": "max_length"},
        "dataloader": {"persistent_workers": True, "batch_size": None},
        "distributed": {"enable_fsdp2_prefetch": True, "moe": {"wrap_outer_model": False}},
        "loss_fn": {"_target_": "loss.ChunkedCrossEntropy", "chunk_len": 8, "fp32_upcast": False},
        "moe_metrics": {"enabled": True},
        "qat": {"enabled": False, "fake_quant_after_n_steps": 1},
        "skypilot": {"hf_token": "${HF_TOKEN}"},
    }
    assert converted(recipe(**idle)) == converted(recipe())


@pytest.mark.parametrize(
    ("sections", "message", "is_lacking"),
    [
        ({"model": pretrained("google/gemma-3n-E2B")}, "none of our families", True),
        ({"model": pretrained("mistralai/Ministral-3-8B-Base")}, "family ministral3", True),
        ({"model": pretrained("meta-llama/Prompt-Guard")}, "none of our families", True),
        ({"recipe": "FinetuneRecipeForVLM", "processor": {"a": 1}}, "pictures or sound", True),
        ({"peft": {"use_dora": True}}, "asks for DoRA", True),
        ({"neftune": {"noise_alpha": 5}}, "NEFTune", True),
        ({"dataset": CHATS | {"_target_": "Mock"}}, r"give data\.sources=", False),
        ({"dataset": SQUAD | {"split": "train[:100]"}}, "A source is read whole", False),
        ({"dataset": CHATS | {"mask_reasoning_content": True}}, "with its reasoning", False),
        ({"dataset": CHATS | {"path_or_dataset_id": "${DATA}/a"}}, "data.sources=", False),
        ({"optimizer": {"_target_": "dion.Muon", "mu": 0.9}}, "a rate of its own", False),
        ({"peft": {"target_modules": ["*.layers.0.*"]}}, "in every layer", False),
        ({"checkpoint": {"restore_from": "old/step_9"}}, "restore_from: Automodel's", False),
        ({"model": pretrained("moonshotai/Moonlight-16B-A3B")}, "is Python code", False),
        (
            {
                "model": from_config(pretrained_model_name_or_path="Qwen/Qwen3-8B"),
                "dataset": TOKENS,
            },
            "Random weights need the sizes",
            False,
        ),
    ],
)
def test_what_would_change_the_run_is_refused_for_one_reason(
    converted, out, sections, message, is_lacking
):
    with pytest.raises(Refusal, match=message) as refusal:
        converted(recipe(**sections))
    assert len(refusal.value.reasons) == 1 and bool(refusal.value.lacking) == is_lacking
    assert not out.exists()


def test_block_scaled_float8_becomes_rowwise_with_a_note(converted, capsys):
    model = pretrained("Qwen/Qwen3-30B-A3B", backend={"te_fp8": {"recipe": "block"}})
    assert converted(recipe(model=model)).distributed.float8 == "rowwise"
    assert "not for each block" in capsys.readouterr().out


def test_variables_come_from_the_command_or_from_their_defaults(converted):
    dataset = CHATS | {"path_or_dataset_id": "${oc.env:ROOT,/data}/$PART.jsonl"}
    config = converted(recipe(dataset=dataset), "variables={PART:chats}")
    assert config.data.sources == {"/data/chats.jsonl": 1}


@pytest.mark.parametrize(("max_steps", "steps"), [(100, 100), (500, 172)])
def test_a_run_ends_with_its_steps_or_its_epochs_whichever_come_first(converted, max_steps, steps):
    scheduler = {"global_batch_size": 512, "max_steps": max_steps, "num_epochs": 1}
    assert converted(recipe(dataset=SQUAD, step_scheduler=scheduler)).steps == steps


@pytest.mark.parametrize(
    ("name", "peft", "targets"),
    [
        ("Qwen/Qwen3-8B", {"target_modules": ["*.q_proj", "*.mlp.*"]}, "query gate up down"),
        ("Qwen/Qwen3-8B", {"exclude_modules": ["*mlp*"]}, "query key value out"),
        ("microsoft/phi-4", {"target_modules": "*qkv_proj"}, "query key value"),
        ("Qwen/Qwen3-30B-A3B", {"target_modules": ["*.mlp.*"]}, "gate up down experts"),
    ],
)
def test_lora_patterns_become_targets(converted, name, peft, targets):
    lora = converted(recipe(model=pretrained(name), peft=peft)).lora
    assert (lora.rank, lora.targets) == (8, targets.split())


@pytest.mark.parametrize(
    ("keys", "is_noted"),
    [({}, True), ({"lora_A_init": "xavier"}, True), ({"lora_A_init": "uniform"}, False)],
)
def test_adapters_that_start_larger_in_automodel_get_a_note(converted, capsys, keys, is_noted):
    assert converted(recipe(peft={"dim": 8} | keys)).lora.alpha == 32
    assert ("xavier is about 2.4 times" in capsys.readouterr().out) == is_noted


def test_distillation_rescales_a_weight_decay_that_joins_the_gradient(converted):
    adam = {"_target_": "torch.optim.Adam", "lr": 1e-4, "weight_decay": 0.1}
    keys = {"teacher_model": pretrained("Qwen/Qwen2.5-32B"), "kd_ratio": 0.25, "optimizer": adam}
    optim = converted(recipe(recipe=DISTILLATION, **keys)).optim
    assert (optim.name, optim.clip) == ("adam_l2", 4)
    assert (optim.weight_decay, optim.options["eps"]) == (0.4, 4e-8)


def test_mambas_excluded_output_learns_nothing_while_attentions_does(converted, out):
    model = pretrained("nvidia/NVIDIA-Nemotron-Nano-9B-v2")
    converted(recipe(model=model, peft={"exclude_modules": ["*.out_proj"]}))
    trainer = tiny_trainer(out, "optim.warmup=0")
    assert 0 < trainer.step()["loss"] < 20
    weights = dict(trainer.model.named_parameters())
    assert not weights["layers.0.mixer.out.adapter.b"].any()
    assert weights["layers.1.attention.out.adapter.b"].any()


def test_adam_adds_its_decay_to_the_gradient_as_in_torch(converted, out):
    """A row that no token uses has only that gradient, so Adam moves it by the whole rate."""
    converted(recipe(optimizer={"_target_": "torch.optim.Adam", "weight_decay": 0.01}))
    trainer = tiny_trainer(out, "optim.warmup=0", "optim.lr=1e-3")
    embedding = trainer.model.get_parameter("embedding.weight")
    witness = torch.nn.Parameter(embedding[1000].detach().clone())
    witness.grad = torch.zeros_like(witness)
    torch.optim.Adam([witness], lr=1e-3, weight_decay=0.01).step()
    trainer.step()
    torch.testing.assert_close(embedding[1000], witness)


def test_distillation_keeps_the_mix_and_makes_up_for_the_scale(converted, out):
    teacher = pretrained("Qwen/Qwen2.5-32B")
    keys = {"teacher_model": teacher, "kd_ratio": 0.8, "kd_loss_fn": {"temperature": 2}}
    config = converted(recipe(recipe=DISTILLATION, **keys))
    objective, scale = config.objective, 0.8 * 2**2
    assert (objective.teacher, objective.temperature) == ("Qwen/Qwen2.5-32B", 2)
    ours = (objective.label_weight, config.optim.clip, config.optim.epsilon)
    assert [scale * each for each in ours] == pytest.approx([0.2, 1, 1e-8], rel=1e-9, abs=0)


def test_a_benchmark_has_random_weights_forced_balance_and_no_clipping(converted, out):
    model = from_config(pretrained_model_name_or_path="openai/gpt-oss-20b")
    model["backend"] = {"fake_balanced_gate": True}
    keys = {"model": model, "dataset": RANDOM, "benchmark": {"num_nodes": 2, "peak_tflops": 989}}
    config = converted(recipe(recipe="BenchmarkingRecipeForNextTokenPrediction", **keys))
    assert "init_from" not in out.read_text() and config.model.moe.n_experts == 32
    assert (config.objective.name, config.data.seq_len) == ("next_token", 512)
    assert (config.optim.clip, config.launcher.ranks) == (None, 16)
    assert (config.model.routing.force_balance, config.model.routing.balance_loss) == (True, 0)


@pytest.mark.parametrize("is_in_a_folder", [False, True])
def test_an_architecture_has_the_parameters_that_transformers_gives_it(
    converted, tmp_path, is_in_a_folder
):
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 3, "num_experts": 10, "mlp_only_layers": [1], "vocab_size": 300}
    theirs = transformers.Qwen3MoeConfig(**sizes)
    model = from_config(_target_="transformers.Qwen3MoeConfig", **sizes)
    if is_in_a_folder:
        theirs.save_pretrained(tmp_path / "model")
        model = from_config(pretrained_model_name_or_path=str(tmp_path / "model"))
    dataset = TOKENS | {"tokenizer": {"pretrained_model_name_or_path": "Qwen/Qwen3-8B"}}
    config = converted(recipe(model=model, dataset=dataset))
    with torch.device("meta"):
        count = transformers.Qwen3MoeForCausalLM(theirs).num_parameters()
    assert (
        sum(torch.Size(shape).numel() for shape in parameter_shapes(config.model).values()) == count
    )
    assert (config.data.sources, config.data.split) == ({TOKENS["paths"]: 1}, [900, 50, 50])


def test_squad_starts_on_a_model_without_a_chat_template(converted, out, tmp_path):
    assert converted(recipe(dataset=SQUAD)).data.chat_template == "auto"
    record = {"context": "It is noon.", "question": "When?", "answers": {"text": ["noon"]}}
    (tmp_path / "squad.jsonl").write_text(f"{json.dumps(record)}\n" * 8)
    data = ["data.chat_template=auto", f"data.root_dir={tmp_path}", "data.sources={squad.jsonl:1}"]
    assert 0 < tiny_trainer(out, *data).step()["loss"] < 20


def test_auto_leaves_a_tokenizer_its_own_template(tmp_path):
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}")
    tokenizer = with_template(load_tokenizer("bytes"), str(tmp_path / "own.jinja"))
    assert with_template(tokenizer, "auto") is tokenizer


def test_a_template_is_found_above_the_recipe_or_written_beside_the_experiment(
    converted, out, tmp_path
):
    template = "{% for turn in messages %}${{ turn.content }} $HOME{% endfor %}"
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples" / "chat.jinja").write_text(template)
    named = recipe(dataset=CHATS | {"chat_template": "examples/chat.jinja"})
    found = converted(named, name="examples/recipe.yaml").data.chat_template
    assert found == str(tmp_path / "examples" / "chat.jinja")

    config = converted(recipe(dataset=CHATS | {"chat_template": template}))
    beside = out.with_suffix(".jinja")
    assert (config.data.chat_template, beside.read_text()) == (str(beside), template)
    out.unlink()
    with pytest.raises(bl.UserError, match=r"converted\.jinja exists"):
        convert(str(tmp_path / "recipe.yaml"), [f"out={out}"])
    assert not out.exists()


@pytest.mark.parametrize(
    ("keys", "is_noted"),
    [
        ({"path_or_dataset_id": "data/other.jsonl"}, True),
        ({"split": "train[:9]"}, True),
        ({"split": "validation"}, False),
    ],
)
def test_other_validation_data_gets_a_note(converted, capsys, keys, is_noted):
    converted(recipe(validation_dataset=CHATS | keys))
    assert ("not the recipe's validation_dataset" in capsys.readouterr().out) == is_noted
