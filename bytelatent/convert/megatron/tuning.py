"""MindSpeed's stages of post-training, its LoRA, and where a run starts from."""

from bytelatent.convert.translation import Translation

_STAGES = {name: name for name in ("sft", "dpo", "simpo", "orm", "prm")}
_STAGES |= {"ray_ppo": "ppo", "trl_ppo": "ppo", "ray_grpo": "grpo", "ray_online_dpo": "online_dpo"}

# Our key in `objective` -> the flag, and its default where that is not ours.
_DPO = {
    "beta": ("dpo-beta", None),
    "loss": ("dpo-loss-type", None),
    "label_smoothing": ("dpo-label-smoothing", None),
    "sft_weight": ("pref-ftx", None),
    "reference": ("ref-model", None),
}
_ONLINE = {
    "reference": ("ref-model", None),
    "reward.model": ("reward-model", None),
    "reward.verifier": ("verifier", None),
    "reward.missing_eos_penalty": ("missing-eos-penalty", None),
    "rollout.temperature": ("temperature", 0.7),
    "rollout.max_new_tokens": ("max-new-tokens", 128),
    "rollout.gpus": ("num-gpus-for-infer", None),
    "rollout.tp_size": ("inference-tensor-model-parallel-size", None),
}
_POLICY_GRADIENT = _ONLINE | {
    "samples": ("n-samples-per-prompt", 1),
    "clip": ("clip-ratio", None),
    "kl_coef": ("kl-coef", 0.3),
    "entropy_coef": ("entropy-coeff", 0.001),
    "whiten": ("advantage-whiten", None),
}
_SETTINGS: dict[str, dict[str, tuple[str, float | None]]] = {
    "dpo": {**_DPO},
    "simpo": {
        "beta": ("simpo-beta", None),
        "loss": ("simpo-loss-type", None),
        "label_smoothing": ("simpo-label-smoothing", None),
        "target_margin": ("gamma-beta-ratio", None),
        "sft_weight": ("pref-ftx", None),
    },
    "prm": {"placeholder": ("placeholder-token", None), "reward_tokens": ("reward-tokens", None)},
    "online_dpo": {**_DPO, **_ONLINE},
    "grpo": _POLICY_GRADIENT,
    "ppo": _POLICY_GRADIENT
    | {"gamma": ("gamma", None), "lam": ("lam", None), "value_clip": ("cliprange-value", None)},
}
_MATRICES = {
    "linear_qkv": ["query", "key", "value"],
    "query_key_value": ["query", "key", "value"],
    "linear_proj": ["out"],
    "dense": ["out"],
    "linear_fc1": ["gate", "up"],
    "dense_h_to_4h": ["gate", "up"],
    "linear_fc2": ["down"],
    "dense_4h_to_h": ["down"],
}
_MODULES = {"word_embeddings": "embedding", "embedding": "embedding", "output_layer": "output"}
_RESETS = ("reset-attention-mask", "reset-position-ids")
_PACKING = ("pack", "neat-pack", *_RESETS)
_PIECES = "fix-sub-seq-length"
_CHECKPOINTS = (
    "init_from",
    "lora.load",
    "objective.reference",
    "objective.reward.model",
    "objective.teacher",
)
# Theirs count rollouts, and ours updates.
_LENGTHS = ("steps", "optim.warmup", "optim.decay_steps")
_INTERVALS = ("checkpoint.dump.every", "checkpoint.eval.every", "stop.every_steps")


def translate(t: Translation) -> None:
    stage = t.choose("objective.name", "stage", _STAGES, "sft" * t.is_on("is-instruction-dataset"))
    if stage is None:
        _documents(t)
        _distillation(t)
    else:
        _examples(t)
    for ours, (flag, default) in _SETTINGS.get(stage, {}).items():
        t.copy(f"objective.{ours}", flag, default)
    if "reward-tokens" in t and stage == "prm":  # which may look like numbers
        t.put("objective.reward_tokens", t.words("reward-tokens"), "reward-tokens")
    if stage in ("ppo", "grpo", "online_dpo"):
        _rollouts(t)
    if "lora-target-modules" in t:
        _lora(t)
    _origin(t, is_tuning=stage is not None)


def imply_instructions(t: Translation) -> None:
    """Megatron-DeepSpeed's finetune_llama.py tunes on Alpaca's records, with no flag to say so."""
    t.theirs["is-instruction-dataset"] = True
    t.notes.append(
        "finetune_llama.py words each prompt as Alpaca does. Here the chat template words it: "
        "apps.train --preview shows how, and data.chat_template sets another."
    )


def _documents(t: Translation) -> None:
    t.put("data.add_bos", False)
    if "handler-name" in t:  # MindSpeed then tokenizes the text itself, as we do.
        t.put("data.add_eos", t.is_on("append-eod"), "handler-name", "append-eod")
    if t.is_on("no-shuffle"):
        t.refuse("Pretraining always shuffles its documents.", "no-shuffle")
    if t.is_on("is-pairwise-dataset"):
        t.refuse("Pairs need a --stage.", "is-pairwise-dataset")
    if t.number(_PIECES) > 0 and t.is_on("reset-attention-mask"):
        _pieces_as_rows(t)
    else:
        _masks(t)


def _pieces_as_rows(t: Translation) -> None:
    """MindSpeed's benchmarks restart attention every so many tokens, wherever documents end.

    Each such piece sees only itself, as a row does.
    """
    whole, piece = t.size("data.seq_len"), t.count(_PIECES)
    pieces, left_over = divmod(whole, piece)
    if left_over or "data.ramp_up" in t.ours or t.is_on("eod-mask-loss"):
        reason = "It converts if it divides --seq-length, without a ramp-up or --eod-mask-loss."
        t.refuse(reason, _PIECES)
        return
    t.put("data.seq_len", piece, _PIECES, *_RESETS)
    t.ours["model.max_seqlen"] = t.ours.get("model.max_seqlen") or whole
    t.ours.setdefault("data.batch_size", 1)
    for key in ("data.batch_size", "data.global_batch_size", "eval.validation.max_steps"):
        if isinstance(t.ours.get(key), int):
            t.ours[key] *= pieces
    t.notes.append(
        f"Each row of {whole:,} tokens, in which attention restarts every {piece:,}, has become "
        f"{pieces} rows. An update has as many tokens as in the recipe."
    )


def _masks(t: Translation) -> None:
    is_masked = any(map(t.is_on, _RESETS))
    t.put("data.doc_masking", is_masked, *_RESETS, "eod-mask-loss")
    if t.is_on("eod-mask-loss") and not is_masked:
        reason = "The loss stops at a document's end only where attention does."
        t.need("data.doc_masking", reason, "eod-mask-loss")
    absent = [f"--{flag}" for flag in (*_RESETS, "eod-mask-loss") if not t.is_on(flag)]
    if is_masked and absent and "data.doc_masking" not in t.overrides:
        t.notes.append(
            "data.doc_masking stops attention, positions and the loss at each document's end, so "
            f"the run acts as if the recipe also had {' and '.join(absent)}."
        )
    has_no_ends = not t.final_value("data.add_eos", True)
    if is_masked and has_no_ends and "data.doc_masking" not in t.overrides:
        t.notes.append(
            "MindSpeed finds a document's end by its EOD token, and without --append-eod gives "
            "raw text none, so its attention crosses documents. Here it stops at each. For "
            "MindSpeed's run on raw text, set data.doc_masking=false."
        )


def _distillation(t: Translation) -> None:
    """Megatron-DeepSpeed's loss is the cross-entropy plus beta * temperature^2 * KL."""
    flag = t.first("kd", "mos")
    weight = t.number("kd-beta-ce", 1) * t.number("kd-temp", 1) ** 2
    if not (t.is_on(flag) and weight):
        return
    t.put("objective.name", "distill", flag)
    t.put("objective.records", "text", flag)
    t.put("objective.label_weight", 1 / weight, "kd-beta-ce", "kd-temp")
    t.copy("objective.temperature", "kd-temp")
    t.copy("objective.teacher", "load-teacher")
    if "load-teacher" not in t:
        t.need("objective.teacher", "It is missing.", "load-teacher")
    if weight != 1:
        t.notes.append(
            f"The loss is DeepSpeed's divided by {weight:g}, so that the divergence has the weight "
            "1. Adam's updates do not depend on that, but optim.clip does."
        )


def _examples(t: Translation) -> None:
    t.credit("objective.name", "is-instruction-dataset", "is-pairwise-dataset")
    if t.number(_PIECES) > 0:
        t.refuse("Attention restarts only where an example ends.", _PIECES)
    t.skip(
        "A record's fields tell its shape, and the template ends it.", "handler-name", "append-eod"
    )
    t.put("data.packing", any(map(t.is_on, _PACKING)), *_PACKING)
    if t.is_on("pack") and not any(map(t.is_on, ("neat-pack", *_RESETS))):
        t.notes.append("The examples in a packed row do not see each other, as with --neat-pack.")
    t.put("data.shuffle", not t.is_on("no-shuffle"), "no-shuffle")
    t.copy("data.pad_to_multiple", "pad-to-multiple-of")
    if t.is_on("cut-max-seqlen"):
        t.put("data.overlong", "truncate", "cut-max-seqlen")
    elif not t.ours.get("data.packing"):
        t.notes.append(
            "MindSpeed shortens the prompt and the answer of an overlong example in proportion. "
            "Here data.overlong cuts its end or drops it, and an overlong pair is dropped."
        )
    if t.text("enable-thinking", "none").lower() != "none":
        t.put("data.enable_thinking", t.is_on("enable-thinking"), "enable-thinking")
    if "data.sources" not in t.overrides:
        t.notes.append(
            "MindSpeed's encoded examples are not read. Point data.sources at the records that "
            "they were made from."
        )
    if "prompt-type" in t and "data.chat_template" not in t.overrides:
        t.notes.append(
            f"The tokenizer's chat template stands in for MindSpeed's {t.text('prompt-type')}. "
            "apps.train --preview shows it, and data.chat_template sets another."
        )


def _rollouts(t: Translation) -> None:
    if "max-prompt-length" in t and "max-new-tokens" not in t:
        room = t.size("data.seq_len") - t.count("max-prompt-length")
        t.put("objective.rollout.max_new_tokens", room, "max-prompt-length")
    for flag, whole in (("top-k", 0), ("top-p", 1)):
        if t.number(flag, whole) != whole:
            t.refuse("Rollouts sample from the whole distribution that is trained.", flag)
    t.copy("objective.rollout.epochs", "ppo-epochs")
    updates = t.count("ppo-epochs")
    if "ppo-mini-batch-size" in t:
        rows, whole = t.count("ppo-mini-batch-size"), t.size("data.global_batch_size")
        t.put("data.global_batch_size", min(rows, whole), "ppo-mini-batch-size")
        t.put("objective.rollout.minibatches", max(1, whole // rows), "ppo-mini-batch-size")
        updates *= max(1, whole // rows)
    for key in (*_LENGTHS, *_INTERVALS):
        if isinstance(t.ours.get(key), int):
            t.ours[key] *= updates


def _lora(t: Translation) -> None:
    t.copy("lora.rank", "lora-r", 16)
    t.copy("lora.alpha", "lora-alpha")
    t.copy("lora.load", "lora-load")
    modules = t.words("lora-target-modules")
    targets = [each for module in modules for each in _MATRICES.get(module, [])]
    if not t.ours["model.ffn_gated"]:
        targets = [each for each in targets if each != "gate"]
    if "model.moe.n_experts" in t.ours and {"up", "down"} & set(targets):
        targets.append("experts")
    t.put("lora.targets", targets, "lora-target-modules")
    if others := [module for module in modules if module not in _MATRICES]:
        t.need("lora.targets", f"No matrix here stands for {others[0]}.", "lora-target-modules")
    trained = t.words("lora-modules-to-save")
    t.put("lora.trained", [_MODULES.get(name, name) for name in trained], "lora-modules-to-save")
    if others := [module for module in trained if module not in _MODULES]:
        t.need("lora.trained", f"No module here stands for {others[0]}.", "lora-modules-to-save")
    if t.is_on("qlora"):
        t.put("lora.quantize", "nf4", "qlora")
    if (last := "lu-lora-final-layer-index") in t:
        t.put("lora.local_layers", t.number(last) + 1, last)
        t.copy("lora.local_lr", "lu-lora-lr")
        t.copy("lora.local_lr_ratio", "lu-lora-lr-ratio")


def _origin(t: Translation, is_tuning: bool) -> None:
    flag = t.first("pretrained-checkpoint", "load")
    is_resume = t.text(flag) == t.text("save") and not (is_tuning or t.is_on("finetune"))
    if is_resume:
        t.skip("Running again resumes the run folder.", flag)
    elif t.text(flag) == "None":
        t.skip("It names no checkpoint, so the weights are random.", flag)
    elif flag in t:
        t.put("init_from", t.text(flag), flag, "finetune")
        if flag == "load" and not (t.is_on("finetune") or t.is_on("reset-iteration")):
            t.notes.append(
                "Without --finetune, Megatron goes on from the step, the schedule and the place "
                "in the data that --load holds, unless it is a release. This run takes only its "
                "weights, and starts at step 0 with a fresh optimizer."
            )
    if keys := [key for key in _CHECKPOINTS if key in t.ours and key not in t.overrides]:
        t.notes.append(
            f"Megatron's checkpoints are not read. Point {' and '.join(keys)} at the same weights "
            "in Hugging Face's format, or for random ones, set init_from=null."
        )
