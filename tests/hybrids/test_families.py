"""What tests/pretrained's round trips do not reach: the forms in which models are published."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import bytelatent as bl
from bytelatent.models.building import parameter_shapes
from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.export import export_adapters
from bytelatent.pretrained.hf.settings import read_settings, write_settings
from bytelatent.pretrained.locate import locate
from tests.helpers import ROOT, as_witness, debug_config, fit, logits_of, random_decoder, run_here
from tests.pretrained.families import NEWER, TOKENS, assert_same_logits, random_model, reload


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in settings.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))


def test_mxfp4_experts_are_what_transformers_decodes_also_in_any_region(tmp_path):
    theirs = random_model("gpt_oss", hidden_size=64, intermediate_size=32)
    theirs.save_pretrained(tmp_path)
    tensors, generator = load_file(tmp_path / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 125, shape, generator=generator, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        theirs.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, tmp_path / "model.safetensors")
    edit_settings(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_same_logits(bl.load(tmp_path), theirs)

    source = locate(tmp_path).open_weights().keywords["source"]
    part = source(
        "layers.1.feed_forward.experts.up.weight", (slice(2, 5), slice(3, 9), slice(7, 50))
    )
    assert torch.equal(part, theirs.model.layers[1].mlp.experts.gate_up_proj[2:5, 7:50, 7:19:2].mT)
    del tensors[f"{name}_scales"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(bl.UserError, match="is not MXFP4"):
        bl.load(tmp_path)


_VISION = {"hidden_size": 16, "intermediate_size": 16}
_SIGLIP = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
_QWENS = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 48}


@pytest.mark.parametrize(
    ("case", "vision"), [("gemma3", _SIGLIP), ("qwen3_5", _QWENS), ("qwen3_5_moe", _QWENS)]
)
@pytest.mark.parametrize("as_first_published", [True, False])
def test_the_text_of_a_multimodal_model_is_read(case, vision, as_first_published, tmp_path):
    text = random_model(case)
    config = transformers.AutoConfig.for_model(case, text_config=text.config, vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=as_first_published)
    assert_same_logits(bl.load(tmp_path), text)


@pytest.mark.parametrize("case", ["gemma3", "olmo3"])
def test_transformers_4s_spelling_scales_only_the_full_layers(case, tmp_path):
    random_model(case).save_pretrained(tmp_path)
    old = {"rope_parameters": None, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    old |= {"rope_theta": 5e5, "rope_local_base_freq": 321.0 if case == "gemma3" else None}
    edit_settings(tmp_path, **old)
    assert_same_logits(bl.load(tmp_path), reload(tmp_path))


@pytest.mark.parametrize("family", dict.fromkeys(kind for kind, _ in NEWER.values()))
def test_each_default_is_transformers_own(family):
    needed = {"deepseek_v2": {"num_experts_per_tok": 6}, "glm4_moe": {"head_dim": 128}}
    settings = needed.get(family, {})
    config = transformers.AutoConfig.for_model(family, **settings)
    ours = read_settings({"model_type": family, **settings}, family)
    assert ours.architecture() == read_settings(config.to_dict(), family).architecture()


@pytest.mark.parametrize(
    ("preset", "size"),
    [
        ("gemma3_1b", 999_885_952),
        ("olmo2_1b", 1_484_916_736),
        ("olmo3_7b", 7_298_011_136),
        ("smollm3_3b", 3_075_098_624),
        ("deepseek_v2_lite", 15_706_484_224),
        ("gpt_oss_20b", 20_914_757_184),
        ("qwen3_next_80b", 79_674_391_296),
    ],
)
def test_presets_have_their_published_sizes_and_their_own_family(preset, size):
    config = bl.load_config([f"model={preset}"]).model
    assert sum(shape.numel() for shape in parameter_shapes(config).values()) == size
    assert write_settings(config)["model_type"] == config.family
    assert bl.load_config([f"model={preset}", "+scale=tiny"]).model.dim == 64


@pytest.mark.parametrize("key", ["logit_multiplier", "depth_multiplier", "attention_scale"])
def test_a_llama_with_one_of_granites_multipliers_is_a_granite(key):
    ours = random_decoder(**{key: 0.3})
    found, expected = logits_of(ours, TOKENS % 260), as_witness(ours)(TOKENS % 260).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_a_model_that_names_no_family_finds_the_one_that_has_its_parts():
    ours = random_decoder(mixers=["mamba2"], feed_forwards=[False])
    found, expected = logits_of(ours, TOKENS % 260), as_witness(ours)(TOKENS % 260).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    hybrid = bl.load_config(["+experiment=hybrid", "model.vocab_size=300"]).model
    assert write_settings(hybrid)["model_type"] == "qwen3_5_text"
    with pytest.raises(bl.UserError, match=r"cannot have .*model.mixers=\['hawk'\]"):
        write_settings(ModelConfig(mixers=["hawk"]))


@pytest.mark.parametrize("case", NEWER)
def test_a_reward_model_is_exported_as_a_class_that_exists_or_is_refused(case):
    config = read_settings(random_model(case).config.to_dict(), case)
    reward_model = config.model_copy(update={"heads": "value"})
    if case.startswith(("glm4", "mamba", "nemotron", "granite")):
        with pytest.raises(bl.UserError, match="No Hugging Face architecture"):
            write_settings(reward_model)
    else:
        settings = write_settings(reward_model)
        theirs = getattr(transformers, settings["architectures"][0])
        assert theirs.config_class.model_type == settings["model_type"]


def test_a_plugin_adds_a_family_both_ways(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 300}
    config = transformers.ArceeConfig(**sizes, num_attention_heads=4, initializer_range=0.3)
    transformers.ArceeForCausalLM(config).save_pretrained(tmp_path / "in")
    with pytest.raises(bl.UserError, match="A plugin can add one"):
        bl.load(tmp_path / "in")
    file = ROOT / "examples/arcee.py"
    assert_same_logits(bl.load(tmp_path / "in", plugins=[file]), reload(tmp_path / "in"))
    plugins, run = f"plugins=[{file}]", tmp_path / "run"
    fit(debug_config(run, plugins, f"init_from={tmp_path}/in", "steps=1", "eval=none"))
    run_here("export", f"model_path={run}", f"out={tmp_path}/out", plugins)
    exported = reload(tmp_path / "out")
    assert isinstance(exported, transformers.ArceeForCausalLM)
    assert_same_logits(bl.load(run), exported)


def test_max_seqlen_lifts_the_context_unless_positions_are_learned(tmp_path):
    random_model("mamba2", vocab_size=260).save_pretrained(tmp_path / "mamba")
    edit_settings(tmp_path / "mamba", max_position_embeddings=8)
    settings = [f"init_from={tmp_path}/mamba", "data.tokenizer.name=bytes", "data.seq_len=8"]
    fit(debug_config(tmp_path / "run", *settings, "steps=1", "eval=none", "lora.rank=2"))
    [short] = bl.load(tmp_path / "run").generate(["ab"], max_new_tokens=4)
    [long] = bl.load(tmp_path / "run", max_seqlen=64).generate(["ab"], max_new_tokens=40)
    assert len(long) > 20 and long.startswith(short)
    with pytest.raises(bl.UserError, match="PEFT refuses an adapter on a Mamba"):
        export_adapters(locate(tmp_path / "run"), tmp_path / "adapter", "fp32")

    random_model("gpt2").save_pretrained(tmp_path / "gpt2")
    with pytest.raises(bl.UserError, match="has learned"):
        bl.load(tmp_path / "gpt2", max_seqlen=9999).logits(TOKENS)
