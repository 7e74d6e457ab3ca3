import json
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torchao.quantization import to_nf4

import bytelatent as bl
from bytelatent.commands.model_commands import export
from bytelatent.config.commands import ExportCommand
from tests.helpers import column, fit
from tests.posttrain.runs import first_step, source, tiny
from tests.pretrained.families import TOKENS, random_model, reload

RECORD = {"prompt": "What is it?", "completion": " It is this."}
IDS = torch.tensor([[1, *(byte + 4 for byte in "".join(RECORD.values()).encode()), 2]])


def stored(case, folder):
    random_model(case).save_pretrained(folder / "base")
    return f"init_from={folder}/base data.tokenizer.name=bytes data.seq_len=64"


def as_peft(run, folder):
    export(ExportCommand(model_path=str(run), out=f"{folder}/adapter", merge=False))
    return peft.PeftModel.from_pretrained(reload(folder / "base"), folder / "adapter").eval()


def test_adapters_alone_are_written_with_a_warning_of_the_check_that_they_do_not_get(
    tmp_path, capsys
):
    fit(tiny("sft", tmp_path / "run", stored("llama", tmp_path), "lora.rank=2", "steps=1"))
    out = tmp_path / "adapter"
    export(ExportCommand(model_path=f"{tmp_path}/run", out=str(out), merge=False, verify=True))
    assert "verify does nothing" in capsys.readouterr().out
    assert (out / "adapter_config.json").exists()


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", "lora.trained=[norm,lm_head]"),
        ("llama3", "lora.targets=[q_proj,down] lora.trained=[embedding]"),
        ("gpt2", "lora.targets=[query,value,out,up]"),
        ("bloom", ""),
        ("phi3", "lora.save_base=true"),
    ],
)
def test_an_adapter_gives_the_same_logits_live_merged_and_in_peft(case, settings, tmp_path):
    settings += f" {stored(case, tmp_path)} lora.rank=3 lora.alpha=5 steps=4 optim.lr=2e-2"
    (trainer := bl.Trainer(tiny("sft", tmp_path / "run", settings))).fit()
    positions = torch.arange(40).expand(2, -1)
    live = trainer.model.eval()(TOKENS, positions, lambda head, hidden: head.logits(hidden))
    assert (live - reload(tmp_path / "base")(TOKENS).logits).abs().max() > 0.1
    export(ExportCommand(model_path=f"{tmp_path}/run", out=f"{tmp_path}/merged", verify=False))
    for logits in (as_peft(tmp_path / "run", tmp_path), reload(tmp_path / "merged")):
        torch.testing.assert_close(logits(TOKENS).logits, live, rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", ["llama", "gpt2", "bloom"])
def test_pefts_adapters_load(case, tmp_path):
    stored(case, tmp_path)
    options = {"use_rslora": True, "rank_pattern": {"down_proj": 2}, "alpha_pattern": {"o_proj": 1}}
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    theirs = peft.get_peft_model(reload(tmp_path / "base"), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    actual = bl.load(tmp_path / "adapter").logits(TOKENS)
    torch.testing.assert_close(actual, theirs(TOKENS).logits, rtol=0, atol=1e-4)


def test_training_goes_on_from_pefts_adapter_with_its_loss_and_gradients(tmp_path):
    settings = f"{stored('llama', tmp_path)} {source(tmp_path, [RECORD])} data.packing=false"
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False
    )
    theirs = peft.get_peft_model(reload(tmp_path / "base"), config)
    theirs.save_pretrained(tmp_path / "adapter")
    settings += f" lora.load={tmp_path}/adapter lora.alpha=6"
    row, gradients, _ = first_step(tiny("sft", tmp_path / "run", f"{settings} lora.rank=4"))
    labels = IDS.where(torch.arange(IDS.shape[1]) > len(RECORD["prompt"]), -100)
    (loss := theirs(IDS, labels=labels).loss).backward()
    expected = [p.grad for p in theirs.parameters() if p.requires_grad]
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(list(gradients.values()), expected, rtol=0, atol=1e-4)
    with pytest.raises(bl.UserError, match="has rank 4"):
        bl.Trainer(tiny("sft", tmp_path / "other", f"{settings} lora.rank=8"))


def test_an_adapter_that_is_not_plain_lora_is_refused(tmp_path):
    stored("llama", tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
    peft.get_peft_model(reload(tmp_path / "base"), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(bl.UserError, match="use_dora"):
        bl.load(tmp_path / "adapter")


def test_a_checkpoint_holds_only_the_adapters_and_knows_its_base(base, tmp_path):
    shutil.copytree(base, tmp_path / "base")
    config = tiny("sft", tmp_path / "run", f"init_from={tmp_path}/base lora.rank=1 steps=2")
    fit(config)
    [checkpoint] = (tmp_path / "run/checkpoints").iterdir()
    assert b"embedding" not in (checkpoint / ".metadata").read_bytes()
    assert (
        json.loads((checkpoint / "manifest.json").read_text())["base"]["path"] == f"{tmp_path}/base"
    )
    weights = tmp_path / "base/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    for attempt in (lambda: bl.load(tmp_path / "run"), lambda: bl.Trainer(config)):
        with pytest.raises(bl.UserError, match=r"needs the weights that .*base.*other weights"):
            attempt()


def test_qlora_computes_with_torchaos_weights_in_an_eighth_of_the_memory(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=300, num_hidden_layers=1, initializer_range=0.1, **sizes
    )
    (theirs := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path / "base")
    settings = f"init_from={tmp_path}/base data.tokenizer.name=bytes lora.rank=2 lora.quantize=nf4"
    (
        trainer := bl.Trainer(tiny("sft", tmp_path / "run", f"{settings} steps=3 optim.lr=1e-2"))
    ).fit()
    matrices = [p for name, p in theirs.named_parameters() if "proj" in name]
    held = sum(p.nbytes for name, p in trainer.model.named_parameters() if "quantized" in name)
    assert held == sum(p.numel() for p in matrices) * 4.5 / 8
    for matrix in matrices:
        matrix.data = to_nf4(matrix.data).get_original_weight()
    theirs.save_pretrained(tmp_path / "quantized")
    export(ExportCommand(model_path=f"{tmp_path}/run", out=f"{tmp_path}/adapter", merge=False))
    expected = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")(TOKENS).logits
    live = trainer.model(TOKENS, torch.arange(40).expand(2, -1), lambda head, x: head.logits(x))
    for logits in (live, bl.load(tmp_path / "run").logits(TOKENS)):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


def test_lu_lora_follows_its_rule_without_gradients(tmp_path):
    settings = "lora.rank=2 lora.local_layers=2 lora.local_lr=0.01 lora.local_lr_ratio=3"
    with bl.Trainer(tiny("sft", tmp_path, settings)) as trainer:
        adapter, inputs = trainer.model.layers["1"].feed_forward.up.adapter, []
        adapter.register_forward_pre_hook(lambda _, given: inputs.append(given[0].flatten(0, 1)))
        a, b = adapter.a.clone(), adapter.b.clone()
        trainer.step()
    x = torch.cat(inputs)
    assert not x.requires_grad and adapter.a.grad is None

    def stepped(weight, x, rate):
        y = x @ weight.T
        change = y.mean(0)[:, None] * x.mean(0) - y.square().mean(0).diag() @ weight
        return weight - rate * F.normalize(change, dim=0)

    torch.testing.assert_close(adapter.a, stepped(a, x, 0.01))
    torch.testing.assert_close(adapter.b, stepped(b, x @ a.T, 0.03))
    assert trainer.model.layers["2"].feed_forward.up.adapter.b.grad.abs().max() > 0


def test_dropout_changes_training_only(tmp_path):
    for name, rate in (("a", 0), ("b", 0.5)):
        fit(tiny("sft", tmp_path / name, f"lora.rank=2 lora.dropout={rate} steps=4"))
    assert column(tmp_path / "a")[:2] == column(tmp_path / "b")[:2]
    assert column(tmp_path / "a")[-1] != column(tmp_path / "b")[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("lora.alpha=4", "Set lora.rank"),
        ("lora.rank=2 lora.trained=[embeding]", "Did you mean embedding"),
        ("lora.rank=2 lora.targets=[qkv]", "lora.targets"),
        ("lora.rank=2 lora.quantize=nf4 lora.block_size=128", "must divide"),
    ],
)
def test_a_mistake_is_named(settings, message, tmp_path):
    with pytest.raises(bl.UserError, match=message):
        bl.Trainer(tiny("sft", tmp_path, settings))
