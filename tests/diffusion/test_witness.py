"""Against transformers' DiffusionGemma, called one row and one block at a time."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers.models.diffusion_gemma import generation_diffusion_gemma as theirs

import bytelatent as bl
from bytelatent.generation.padded import read_prompts
from bytelatent.models.head import VocabularyHead
from bytelatent.pretrained.export import export
from bytelatent.pretrained.hf.families import FAMILIES
from bytelatent.pretrained.hf.weights import stacks
from bytelatent.pretrained.locate import locate
from tests.diffusion.conftest import CANVAS, VOCABULARY, reload
from tests.posttrain.runs import source, tiny

RANDOM = torch.Generator().manual_seed(0)
TEXT, NOISE = torch.randint(4, VOCABULARY, (2, 2, 40), generator=RANDOM)
RECORDS = [
    {"prompt": "q" * (3 + n) + ":", "completion": " an answer" * (1 + n % 3)} for n in range(8)
]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@torch.no_grad()
def assert_same_model(folder, witness):
    ours, size = bl.load(folder)._decoder, witness.config.canvas_length
    _, cache = read_prompts(ours, TEXT[:, :9].tolist(), 3 * size)
    for start in range(9, 9 + 3 * size, size):
        positions, canvas = cache.advance(size, is_open_block=True), NOISE[:, start : start + size]
        first = witness(TEXT[:, :start], decoder_input_ids=canvas)
        second = witness(
            TEXT[:, :start], decoder_input_ids=canvas, self_conditioning_logits=first.logits
        )
        guess = first.logits.softmax(-1) @ ours.embedding.weight
        close(ours(canvas, positions, VocabularyHead.logits, cache=cache), first.logits)
        close(
            ours(canvas, positions, VocabularyHead.logits, cache=cache, guess=guess), second.logits
        )
        assert first.logits.std() > 0.3 and (second.logits - first.logits).abs().max() > 1e-2
        cache.close_block()
        ours(TEXT[:, start : start + size], positions, VocabularyHead.logits, cache=cache)
    states = ours(TEXT[:, :start], torch.arange(start).expand(2, -1), lambda _, hidden: hidden)
    close(states, first.encoder_last_hidden_state)


def test_an_import_denoises_and_encodes_as_transformers_does(gemma):
    assert_same_model(gemma, reload(gemma))


def test_the_published_spelling_of_the_full_layers_is_read(gemma, tmp_path):
    folder = shutil.copytree(gemma, tmp_path / "copy")
    settings = json.loads((folder / "config.json").read_text())
    del settings["text_config"]["per_layer_config"]
    settings["text_config"] |= {"global_head_dim": 16, "num_global_key_value_heads": 2}
    settings["text_config"]["final_logit_softcapping"] = 30.0
    (folder / "config.json").write_text(json.dumps(settings | {"vision_soft_tokens_per_image": 9}))
    assert locate(folder).model == locate(gemma).model
    settings["text_config"]["use_bidirectional_attention"] = "all"
    (folder / "config.json").write_text(json.dumps(settings))
    with pytest.raises(bl.UserError, match="use_bidirectional_attention"):
        locate(folder)


def tuning(gemma, folder, settings=""):
    sizes = f"init_from={gemma} model.diffusion.canvas_length={CANVAS} optim.clip=null"
    return tiny(
        "diffusion_gemma_gsm8k", folder / "run", f"{sizes} {settings}", source(folder, RECORDS)
    )


def test_the_loss_and_its_gradients_are_those_of_the_formula(gemma, tmp_path):
    with bl.Trainer(config := tuning(gemma, tmp_path)) as trainer:
        objective, seen = trainer._loop.objective, []
        trainer._loop.executor.forward.model.register_forward_pre_hook(
            lambda _, args, options: seen.append((args[2].args[0], options)), with_kwargs=True
        )
        row = trainer.step()
    witness, denoising, encoder, starts = reload(gemma), [], [], set()
    for batch, options in seen:
        for number, length in enumerate(batch.lengths.tolist()):
            clean, noisy = batch.tokens[None, number, :length], batch.tokens[None, number, -CANVAS:]
            start = int(batch.positions[number, -CANVAS])
            starts.add((length - start) // CANVAS)
            with torch.no_grad():
                draft = witness(clean[:, :start], decoder_input_ids=noisy).logits
            draft = draft if number in options["conditioned"] else None
            logits = witness(
                clean[:, :start], decoder_input_ids=noisy, self_conditioning_logits=draft
            )
            answer = clean[0, start : start + CANVAS]
            denoising.append(F.cross_entropy(logits.logits[0], answer, reduction="none"))
            states = witness.model.encoder(clean).last_hidden_state[0, :-1]
            next_logits = 30 * (witness.lm_head(states) / 30).tanh()
            encoder.append(F.cross_entropy(next_logits, clean[0, 1:], reduction="none"))
    terms = torch.cat(denoising).mean(), torch.cat(encoder).mean()
    assert len(starts) > 1 and 0 < sum(len(each["conditioned"]) for _, each in seen) < 8
    assert objective.config.encoder_weight == 1
    assert [row["denoising"], row["encoder"]] == pytest.approx([t.item() for t in terms], abs=1e-4)
    sum(terms).backward()
    ours = {name: p.grad for name, p in trainer.model.named_parameters() if p.requires_grad}
    for stack in stacks(FAMILIES["diffusion_gemma"], config.model):
        if stack.parts.keys() <= ours.keys():
            actual = stack.join({name: ours.pop(name) for name in stack.parts})
            factor = witness.get_parameter(stack.scaled_by)[:, None, None] if stack.scaled_by else 1
            close(actual * factor, witness.get_parameter(stack.name).grad)
    assert not ours


def test_an_export_has_the_trained_model_and_the_untouched_rest(gemma, tmp_path):
    start = shutil.copytree(gemma, tmp_path / "start")
    config = tuning(start, tmp_path, "steps=4 stop.every_steps=2 optim.lr=1e-2")
    bl.Trainer(config).fit()
    shutil.rmtree(start)
    bl.Trainer(config).fit()
    export(locate(config.dump_dir), tmp_path / "out", "fp32", 5e4, check=True)
    assert_same_model(config.dump_dir, witness := reload(tmp_path / "out"))
    assert witness.config.image_token_id == 3
    after = witness.state_dict()
    for name, before in load_file(gemma / "model.safetensors").items():
        is_kept = ".encoder." in name or name.endswith(("router.scale", ".proj.weight", "scalar"))
        assert torch.equal(after[name], before) == is_kept, name


def test_a_model_from_scratch_exports_whole(tmp_path):
    bl.Trainer(config := tiny("diffusion_gemma_gsm8k", tmp_path / "run", "steps=4")).fit()
    export(locate(config.dump_dir), tmp_path / "out", "fp32", 1e9, check=True)
    assert reload(tmp_path / "out").generate(TEXT[:1], max_new_tokens=4).sequences.shape == (1, 44)


@torch.no_grad()
def test_the_sampler_takes_the_steps_of_transformers_on_the_same_noise(gemma, tmp_path):
    """Sharpened and given to copying, so that it accepts several tokens at once and stops early."""
    witness, canvases, drafts = reload(gemma), [], []
    witness.model.decoder.norm.weight *= 2
    for name, gain in witness.named_parameters():
        if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            gain *= 0.2
    witness.save_pretrained(shutil.copytree(gemma, tmp_path / "sure"))
    model = bl.load(tmp_path / "sure")
    model._decoder.register_forward_pre_hook(
        lambda _, args, options: canvases.append((args[0].clone(), options.get("guess"))),
        with_kwargs=True,
    )
    settings = {"denoising": {"steps": 12, "stop_entropy": 0.8}, "max_new_tokens": 3 * CANVAS}
    text = "".join(model.stream("Once upon", seed=0, on_draft=drafts.append, **settings))
    sampler = theirs.EntropyBoundSampler(theirs.EntropyBoundSamplerConfig(0.1), CANVAS, 0, 12)
    tempering = theirs.LinearTemperatureScheduleLogitsProcessor(0.4, 0.8, 12)
    (clean, _), *passes = canvases
    opening, counts = clean.shape[1], []
    while passes:
        stopping, logits = theirs.StableAndConfidentStoppingCriteria(1, 0.8), None
        for left in range(12, 0, -1):
            canvas, guess = passes.pop(0)
            if logits is not None:
                expected = logits.softmax(-1) @ model._decoder.embedding.weight
                torch.testing.assert_close(guess, expected, rtol=0, atol=2e-3)
            # It is given our guess, or rounding would grow from pass to pass.
            with witness.model.decoder.self_conditioning.register_forward_pre_hook(
                lambda _, args, guess=guess: None if guess is None else (args[0], guess * 32**0.5)
            ):
                logits = witness(clean, decoder_input_ids=canvas).logits
            logits = tempering(clean, logits, left)
            sampler.accept_canvas(canvas, canvas, logits, left)
            kept = sampler.accepted_token_mask[0]
            assert [each for _, each in drafts.pop(0)] == kept.unique_consecutive().tolist()
            counts.append(int(kept.sum()))
            if stopping(logits.argmax(-1), logits):
                break
        clean = torch.cat([clean, logits.argmax(-1)], 1)
        if passes:
            assert torch.equal(passes.pop(0)[0], logits.argmax(-1))
    assert 3 < len(counts) < 36 and len(set(counts)) > 1
    assert clean.shape[1] == opening + 3 * CANVAS
    assert text == model._model.tokenizer.decode(clean[0, opening:].tolist())
