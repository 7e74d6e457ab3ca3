import json
import shutil

import pytest
import torch
import transformers

import bytelatent as bl
from bytelatent.models.blt.patching import hashes, offsets_in
from bytelatent.pretrained.export import export
from bytelatent.pretrained.hf.families import FAMILIES
from bytelatent.pretrained.hf.trial_inputs import patch_lengths
from bytelatent.pretrained.hf.weights import stacks
from bytelatent.pretrained.locate import locate
from bytelatent.run.preflight import preflight
from scripts.bench.peer import our_batches
from tests.blt.conftest import TEXT, random_blt
from tests.posttrain.runs import first_step, tiny

TOKENS = torch.tensor([[1, *(b + 4 for b in text.encode()[:60])] for text in (TEXT, TEXT[::-1])])


def reload(folder):
    model, notes = transformers.BltForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values()), notes
    return model


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_the_published_hashes_are_reproduced():
    tokens = torch.tensor([[1, *(byte + 4 for byte in b"hello")]])
    found = hashes(tokens, offsets_in(tokens, None), [3], 500_002)
    assert found.flatten().tolist() == [443987, 25397, 266194, 386177, 358223, 190185]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"vectors": 3, "reads_everywhere": False, "encoder_hash_byte_group_size": [2, 9]},
        {"max_patch_length": 3},
        {"patch_in_forward": False},
    ],
)
@torch.no_grad()
def test_an_import_and_its_export_patch_and_predict_as_transformers(tmp_path, settings):
    (theirs := random_blt(**settings)).save_pretrained(tmp_path / "in")
    ours = bl.load(tmp_path / "in")
    export(locate(tmp_path / "in"), tmp_path / "out", "fp32", 1e9, check=True)
    # With a maximum length, transformers does not know whether the last byte ends its patch.
    known = slice(-1 if "max_patch_length" in settings else None)
    for witness in (theirs, reload(tmp_path / "out")):
        expected = witness(TOKENS).logits
        assert expected.std() > 0.3
        close(ours.logits(TOKENS)[:, known], expected[:, known])
    sizes = set(map(len, ours.patches(TEXT).pieces))
    assert sizes == {1} if "patch_in_forward" in settings else len(sizes) > 2


@torch.no_grad()
def test_a_trained_model_exports_with_any_rule(trained, tmp_path, caplog):
    export(locate(trained), tmp_path / "out", "fp32", 1e9, check=False)
    ours = bl.load(trained)
    assert ("lacks this" in caplog.text) == (ours._decoder.config.blt.patcher.rule != "global")
    patcher = ours._decoder.patcher
    ends = torch.stack([patcher.ends(patcher.of_row(row[None])) for row in TOKENS])
    expected = reload(tmp_path / "out")(TOKENS, patch_lengths=patch_lengths(ends)).logits
    close(ours.logits(TOKENS), expected)
    assert torch.equal(bl.load(tmp_path / "out").logits(TOKENS), ours.logits(TOKENS))


def test_a_training_step_has_the_gradients_of_transformers(imported, tmp_path):
    settings = f"init_from={imported} data.doc_masking=false data.batch_size=8"
    config = tiny("blt_1b", tmp_path, f"{settings} patching.max_patches=128")
    row, ours, _ = first_step(config)
    [batch], theirs = our_batches(config, 1), reload(imported)
    loss = theirs(batch.tokens, labels=batch.tokens, shift_labels=batch.targets).loss
    loss.backward()
    assert row["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for stack in stacks(FAMILIES["blt"], preflight(config, 1).manifest.model):
        if "patcher" not in stack.name:
            actual = stack.join({name: ours.pop(name) for name in stack.parts})
            close(actual, theirs.get_parameter(stack.name).grad)
    assert not ours


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder_hash_byte_group_nb_functions": 2}, "would have to be ignored"),
        ({"patching_mode": "space"}, "patcher would be unused"),
        ({"encoder_config": {"hidden_size": 8}}, "differ in hidden_size"),
        ({"global_config": {"hidden_act": "relu"}}, "global_config needs plain RoPE, silu"),
        ({"decoder_config": "wide"}, "cannot be followed"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(imported, tmp_path, changes, message):
    file = shutil.copytree(imported, tmp_path / "copy") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(bl.UserError, match=message):
        locate(file.parent)


@pytest.mark.parametrize("monotonicity", [False, True])
@torch.no_grad()
def test_a_config_in_the_form_of_transformers_converter_loads(monotonicity, imported, tmp_path):
    shutil.copytree(imported, folder := tmp_path / "converted")
    config = json.loads((folder / "config.json").read_text())
    del config["architectures"]
    config |= {"realtime_patching": True, "patching_device": "cuda", "pm_size": 0}
    config |= {"monotonicity": monotonicity, "patching_threshold_add": 0.3}
    for name in ("encoder_config", "decoder_config", "global_config", "patcher_config"):
        config[name] |= {"norm_eps": 0.3, "rope_scaling": {"rope_type": "default"}}
        config[name]["rope_theta"] = config[name].pop("rope_parameters")["rope_theta"]
        del config[name]["rms_norm_eps"]
    (folder / "config.json").write_text(json.dumps(config))
    close(bl.load(folder).logits(TOKENS), reload(folder)(TOKENS).logits)
