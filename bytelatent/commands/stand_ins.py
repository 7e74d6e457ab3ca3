"""A run without its files: made-up data of the same shapes, and no weights to read."""

import os
from pathlib import Path

from bytelatent.config.layouts import changed
from bytelatent.config.schema import RunConfig
from bytelatent.data.config import TokenizerConfig
from bytelatent.objectives.config import BlockDiffusionConfig, Online, PrmConfig, Referenced
from bytelatent.system.files import Row, write_rows

# Tokens of a row that are left for the chat template and for the end of the text.
_TEMPLATE_ROOM = 32
_STEPS = 1_000_000  # No update that is counted is then the last.


def with_stand_ins(config: RunConfig, folder: Path) -> RunConfig:
    """The same model, batch and layout, on rows that are as long as the config allows.

    Its data is written into `folder`. `config` has its vocabulary's size and its global batch.
    """
    records = [_record(config)] * max(64, config.data.rows_per_update)
    write_rows(folder / "stand_in.jsonl", records)
    changes: dict[str, object] = {
        "dump_dir": str(folder / "run"),
        "init_from": None,
        "plugins": [os.path.abspath(os.path.expanduser(file)) for file in config.plugins],
        "steps": _STEPS,
        "epochs": None,
        "data.root_dir": str(folder),
        "data.sources": {"stand_in.jsonl": 1.0},
        "data.sources_after": {},
        "data.split": None,
        "data.text_field": None,
        "data.ramp_up": None,
        "data.load_async": False,
        "data.tokenizer": TokenizerConfig(name="bytes"),
        "data.chat_template": None if config.objective.reads == "text" else "plain",
        "lora.load": None,
        "patching.entropy_model": None,
        "eval.enabled": False,
        "logging.tensorboard": False,
        "logging.wandb": None,
    }
    if isinstance(config.objective, Referenced):
        changes["objective.reference"] = None
    if isinstance(config.objective, Online):
        changes["objective.reward.model"] = None
        changes["objective.reward.function"] = None
        changes["objective.reward.verifier"] = True
    if isinstance(config.objective, PrmConfig):
        changes["objective.placeholder"] = "|"
        changes["objective.reward_tokens"] = ("+", "-")
    if isinstance(objective := config.objective, BlockDiffusionConfig):
        # Chance decides which rows are denoised twice. In the fullest update, all are.
        is_conditioned = config.model.diffusion and config.model.diffusion.self_conditioning
        if is_conditioned and objective.self_conditioning_rate:
            changes["objective.self_conditioning_rate"] = 1.0
    if config.model.blt and config.model.blt.patcher.needs_entropies:
        changes["model.blt.patcher.threshold"] = config.model.blt.patcher.threshold or 1.0
    return changed(config, changes)


def _record(config: RunConfig) -> Row:
    """Each byte is a token."""
    objective = config.objective
    room = max(8, config.data.seq_len - _TEMPLATE_ROOM)
    if objective.reads == "text":
        return {"text": _words(config.data.seq_len // 4)}
    if isinstance(objective, Online):
        return {"question": _words(room - objective.rollout.max_new_tokens), "answer": "#### 1"}

    question = _words(room // 8)
    room -= len(question)
    if objective.reads in ("pairs", "outcomes"):
        # The two answers are branches of one row.
        answer = _words(room // 2 - 4)
        return {"question": question, "chosen": f"A {answer}", "rejected": f"B {answer}"}
    if objective.reads == "steps":
        steps = [_words(room // 2 - 4)] * 2
        return {"prompt": question, "completions": steps, "labels": [True, False]}
    return {"question": question, "answer": _words(room)}


def _words(length: int) -> str:
    return ("word " * length)[: max(1, length - 1)] + "."
