"""The flags of the optimizer, of logs and of validation, with Megatron's defaults."""

import math

from bytelatent.convert.translation import Translation

_MOMENTS = ("exp-avg-dtype", "exp-avg-sq-dtype")


def translate(t: Translation) -> None:
    t.copy("seed", "seed", 1234)
    for part in (_optimizer, _groups, _records):
        part(t)


def _optimizer(t: Translation) -> None:
    if "lr" not in t:
        t.need("optim.lr", "It is missing.", "lr")
    t.put("optim.lr_min_ratio", t.number("min-lr") / (t.number("lr") or 1), "min-lr")
    if "lr" not in t and "min-lr" in t:
        t.need("optim.lr_min_ratio", "It is a share of --lr here.", "min-lr")
    t.copy("optim.weight_decay", "weight-decay", 0.01)
    _weight_decay_schedule(t)
    t.put("optim.decay_vectors", False)
    t.copy("optim.beta2", "adam-beta2", 0.999)
    t.put("optim.clip", t.number("clip-grad", 1) or None, "clip-grad")
    if t.is_on("o2-optimizer"):
        t.put("optim.moments_dtype", "bf16", "o2-optimizer")
    match [t.text(flag, "fp32") for flag in _MOMENTS]:
        case ["bf16", "bf16"]:
            t.put("optim.moments_dtype", "bf16", *_MOMENTS)
        case kinds if kinds != ["fp32", "fp32"]:
            t.need(
                "optim.moments_dtype", "Both moments are in fp32 or in bf16.", t.first(*_MOMENTS)
            )


def _weight_decay_schedule(t: Translation) -> None:
    style, ends = "weight-decay-incr-style", ("start-weight-decay", "end-weight-decay")
    if t.text(style, "constant") == "constant":
        t.skip("The weight decay is constant.", style, *ends)
        return
    key = "optim.weight_decay_schedule"
    t.choose(f"{key}.shape", style, {name: name for name in ("linear", "cosine")})
    if not all(flag in t for flag in ends):
        t.need(key, "It needs --start-weight-decay and --end-weight-decay.", style)
        return
    largest = max(map(t.number, ends))
    t.put("optim.weight_decay", largest, *ends)
    t.skip("The schedule's two ends take its place.", "weight-decay")
    for name, flag in zip(("start", "end"), ends, strict=True):
        t.put(f"{key}.{name}", t.number(flag) / (largest or 1), flag)


def _groups(t: Translation) -> None:
    groups: list[dict[str, object]] = []
    if "decoupled-lr" in t and t.number("lr"):
        ratio = t.number("decoupled-lr") / t.number("lr")
        matrices = ["embedding.weight"] + ["output.weight"] * (not t.ours["model.weight_tying"])
        groups += [{"match": name, "lr_ratio": float(f"{ratio:.12g}")} for name in matrices]
        t.credit("optim.groups", "decoupled-lr", "decoupled-min-lr")
        ours, theirs = ratio * t.number("min-lr"), t.number("decoupled-min-lr", t.number("min-lr"))
        if not math.isclose(ours, theirs):
            t.notes.append(
                f"The rate of the embedding and the head decays to {ours:.3g}, not {theirs:.3g}: "
                "all rates end at the same share of their peaks."
            )
    if t.is_on(flag := "apply-wd-to-qk-layernorm") and "model.qk_norm" in t.ours:
        decay = t.ours["optim.weight_decay"]
        groups += [{"match": f"*.{x}_norm.*", "weight_decay": decay} for x in ("query", "key")]
        t.credit("optim.groups", flag)
    if groups:
        t.ours["optim.groups"] = groups


def _records(t: Translation) -> None:
    t.copy("logging.freq", "log-interval", 100)
    if "save-interval" not in t:
        t.put("checkpoint.dump.every", None)
    rows = t.number("eval-iters", 100) * t.size("data.global_batch_size", t.size("data.batch_size"))
    if rows and t.ours.get("data.split", [1, 0])[1] and t.ours.get("eval.enabled", True):
        sources = len(t.ours.get("data.sources", ())) or 1
        t.put("eval.validation.max_steps", -(-rows // sources), "eval-iters")
    else:
        t.put("eval.enabled", False, "eval-iters", "split")
    if "profile" in t:  # Megatron-DeepSpeed's flag names a profiler, and the others' is a switch.
        t.put("profiling.run", True, "profile")
        start, end = t.number("profile-step-start", 10), t.number("profile-step-end", 12)
        t.put("profiling.profile_warmup", start, "profile-step-start")
        t.put("profiling.profile_steps", end - start, "profile-step-end")
