import json

import torch

import bytelatent as bl
from bytelatent.pretrained.hf.families import FAMILIES
from bytelatent.pretrained.hf.weights import stacks
from tests.helpers import whole

QUIET = "eval=none async_eval_gpus=null checkpoint.dump.every=null checkpoint.eval.every=null"


def tiny(experiment, folder, settings="", *more):
    arguments = [f"+experiment={experiment}", "+scale=tiny", f"dump_dir={folder}", *QUIET.split()]
    if "eval." in settings.replace("checkpoint.eval.", ""):
        arguments.remove("eval=none")
    return bl.load_config([*arguments, *settings.split(), *more])


def source(folder, records, name="records.jsonl"):
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"data.sources={{{folder / name}:1}}"


def first_step(config, **options):
    """Its row, its unclipped gradients, and the trainer."""
    config = config.model_copy(update={"optim": config.optim.model_copy(update={"clip": None})})
    with bl.Trainer(config, **options) as trainer:
        row = trainer.step()
    learning = ((name, p) for name, p in trainer.model.named_parameters() if p.grad is not None)
    return row, {name: whole(p.grad) for name, p in learning}, trainer


def assert_same_gradients(ours, model, theirs):
    expected = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    actual = {stack.name: stack.join(ours) for stack in stacks(FAMILIES["llama"], model)}
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-2
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
