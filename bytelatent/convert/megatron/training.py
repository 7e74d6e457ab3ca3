"""The flags of the schedule, the data and the layout, with Megatron's defaults."""

import os
import re
from bisect import bisect_right
from itertools import accumulate

from bytelatent.convert.translation import Translation, as_number
from bytelatent.data.config import DataConfig, RampUpConfig

_TOKENIZERS = {
    "PretrainedFromHF": "hf",
    "HuggingFaceTokenizer": "hf",
    "HFTokenizer": "hf",
    "GPT2BPETokenizer": "hf",
    "SentencePieceTokenizer": "sentencepiece",
    "GPTSentencePieceTokenizer": "sentencepiece",
    "Llama2Tokenizer": "sentencepiece",
}
_SELECTIVE = (
    "recompute-activations",
    "recompute-norm",
    "recompute-activation-function",
    "recompute-mla-up-proj",
)


def translate(t: Translation) -> None:
    for part in (_batch, _optimizer, _schedule, _sources, _tokenizer, _layout, _memory, _records):
        part(t)


def _batch(t: Translation) -> None:
    t.copy("seed", "seed", 1234)
    if "rampup-batch-size" not in t:
        return
    match as_number(t.words("rampup-batch-size")):
        case [int(start), int(increment), int(samples)] if start == increment > 0:
            steps = 2 * samples // t.size("data.global_batch_size")
            t.put("data.ramp_up", {"rows": start, "steps": steps}, "rampup-batch-size")
            t.notes.append(
                "The ramp-up spends as many steps on each size, not as many samples. Lengths in "
                "samples or tokens keep their data, so their steps differ from Megatron's. The "
                "learning rate moves by steps here, and there by samples."
            )
        case _:
            t.need("data.ramp_up", "A batch grows by the size it starts at.", "rampup-batch-size")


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


def _ramp(t: Translation) -> list[int]:
    """The rows taken after 0, 1, ... updates, up to the end of the ramp-up."""
    ramp = t.overrides.get("data.ramp_up", t.ours.get("data.ramp_up")) or {}
    rows, steps = (t.size(f"data.ramp_up.{key}", ramp.get(key, 0)) for key in ("rows", "steps"))
    data = DataConfig.model_construct(
        global_batch_size=t.size("data.global_batch_size"),
        ramp_up=RampUpConfig.model_construct(rows=rows, steps=steps),
    )
    return [0, *accumulate(map(data.rows_after, range(steps if rows else 0)))]


def _steps_for(t: Translation, rows: float) -> int:
    """The whole updates that so many rows fill."""
    taken = _ramp(t)
    beyond = max(0, rows - taken[-1]) // t.size("data.global_batch_size")
    return bisect_right(taken, rows) - 1 + int(beyond)


def _rows_in(t: Translation, steps: int) -> int:
    taken = _ramp(t)[: steps + 1]
    return taken[-1] + (steps + 1 - len(taken)) * t.size("data.global_batch_size")


def _in_steps(t: Translation, stem: str, end: int = 0) -> tuple[int | None, str]:
    """A length that the recipe may count in updates, samples or tokens; and the flag that does.

    It counts from the first update, or back from the update `end`.
    """
    flag = t.first(f"{stem}-iters", f"{stem}-tokens", f"{stem}-samples")
    if flag not in t:
        return None, flag
    if flag.endswith("iters"):
        return t.number(flag), flag
    if not t.size("data.global_batch_size", 0):
        t.need("data.global_batch_size", "Steps follow from it only with the batch.", flag)
    rows = t.number(flag) // (t.size("data.seq_len") if flag.endswith("tokens") else 1)
    if end:
        return end - _steps_for(t, max(0, _rows_in(t, end) - rows)), flag
    return _steps_for(t, rows), flag


def _schedule(t: Translation) -> None:
    length, flag = _in_steps(t, "train")
    if length is None:
        t.need("steps", "It is missing.", flag)
    else:
        t.put("steps", length, flag)
    if flag == "train-iters" and "train-tokens" in t:  # whichever comes first ends the run
        short = _steps_for(t, (t.count("train-tokens") - 1) // t.size("data.seq_len"))
        t.put("steps", min(t.count(flag), short + 1), "train-tokens")
    steps = t.size("steps")
    styles = {name: name.lower() for name in ("linear", "cosine", "constant", "WSD")}
    styles["inverse-square-root"] = "inv_sqrt"
    style = t.choose("optim.scheduler", "lr-decay-style", styles, "linear")
    decay, flag = _in_steps(t, "lr-decay")
    if decay and style == "inv_sqrt" and decay < steps:
        t.refuse("inv_sqrt does not drop to its floor before the run ends.", flag)
    elif (
        decay
        and style not in ("constant", "inv_sqrt")
        and decay not in (steps, t.ours.get("steps"))
    ):
        t.put("optim.decay_steps", decay, flag)
    else:
        t.credit("steps", flag)
    warmup, flag = _in_steps(t, "lr-warmup")
    if warmup is None:
        flag = "lr-warmup-fraction"
        warmup = round(t.number(flag) * (decay or steps))
        if len(_ramp(t)) > 1:  # it is a share of the samples
            warmup = _steps_for(t, t.number(flag) * _rows_in(t, decay or steps))
    t.put("optim.warmup", warmup, flag)
    if style == "wsd":
        last, flag = _in_steps(t, "lr-wsd-decay", end=decay or steps)
        t.put("optim.decay_fraction", (last or 0) / (decay or steps), flag)
        if t.text("lr-wsd-decay-style", "exponential") != "linear":
            t.refuse("wsd decays linearly here.", "lr-wsd-decay-style")


def _sources(t: Translation) -> None:
    words = t.words("data-path")
    weights = as_number(words[::2])
    if words and len(words) % 2 == 0 and not any(isinstance(each, str) for each in weights):
        paths = words[1::2]
    elif len(words) > 1 and all("/" in word for word in words):
        paths, weights = [], []
        t.need("data.sources", "Without weights, the corpora's sizes set the mix.", "data-path")
    else:
        paths, weights = [t.text("data-path")] if words else [], [1]
    if not words:
        t.need("data.sources", "The recipe names no files.", t.first("data-path", "mock-data"))
    if paths and "data.sources" not in t.overrides:
        folder = os.path.commonprefix(paths).rpartition("/")[0]
        root = "/".join(filter(None, [t.text("aml-data-download-path").rstrip("/"), folder]))
        t.put("data.root_dir", root or ".", "data-path", "aml-data-download-path")
        mix: dict[str, float] = {}
        for path, weight in zip(paths, weights, strict=True):
            name = path.removeprefix(f"{folder}/") if folder else path
            mix[name] = mix.get(name, 0) + weight
        t.put("data.sources", mix, "data-path")
    elif paths:
        t.credit("data.sources", "data-path")
    shares = as_number(re.split("[,/ ]+", t.text("split", "969,30,1")))
    t.put("data.split", [*shares, 0] if len(shares) == 1 else shares, "split")


def _tokenizer(t: Translation) -> None:
    if "tokenizer-type" not in t:
        t.need("data.tokenizer.name", "It is missing.", "tokenizer-type")
    t.choose("data.tokenizer.name", "tokenizer-type", _TOKENIZERS)
    t.copy("data.tokenizer.path", t.first("tokenizer-name-or-path", "tokenizer-model"))
    if t.text("tokenizer-type") == "GPT2BPETokenizer":
        t.put("data.tokenizer.path", "openai-community/gpt2", "vocab-file", "merge-file")
        t.notes.append(
            "The tokenizer is taken to be GPT-2's. If yours is another, set data.tokenizer.path "
            "to its tokenizer.json."
        )


def _layout(t: Translation) -> None:
    # fp16 differs from bf16 in rounding only.
    is_half = t.is_on("bf16") or t.is_on("fp16")
    t.put("distributed.model_dtype", "bf16" if is_half else "fp32", "bf16", "fp16")
    if (flag := t.first("o2-gradient", "grad-reduce-in-bf16")) in t:
        t.put("distributed.gradient_dtype", "bf16", flag)
    if (context := t.size("distributed.cp_size")) > 1:
        algorithms = {"ulysses_cp_algo": context, "megatron_cp_algo": 1, "mamba_cp_algo": context}
        algorithms["hybrid_cp_algo"] = t.count("ulysses-degree-in-cp")
        t.choose("distributed.ulysses_size", "context-parallel-algo", algorithms)
        if t.text("context-parallel-algo") == "hybrid_cp_algo":
            t.credit("distributed.ulysses_size", "ulysses-degree-in-cp")
    if t.size("distributed.pp_size") > 1:
        t.choose("distributed.pp_schedule", "schedules-method", {"dualpipev": "dual_pipe_v"})
        if "noop-layers" in t:
            cuts = ("num-layer-list", "num-layers-per-virtual-pipeline-stage")
            t.skip("The stages are balanced afresh, without the empty layers.", *cuts)
        elif "num-layer-list" in t:
            counts = as_number(t.text("num-layer-list").split(","))
            t.put("distributed.stage_layers", counts, "num-layer-list")
        else:
            t.copy("distributed.layers_per_stage", "num-layers-per-virtual-pipeline-stage")
    for axis, flag in (("tp", "tensor-model-parallel-size"), ("ep", "expert-model-parallel-size")):
        t.put(f"eval.generator.{axis}_size", t.size(f"distributed.{axis}_size"), flag)


def _memory(t: Translation) -> None:
    granularity, flags = t.text("recompute-granularity"), ("recompute-granularity", *_SELECTIVE)
    if granularity == "full" or t.is_on("checkpoint-activations"):
        t.put("distributed.full_activation_checkpointing", True, "checkpoint-activations", *flags)
    elif granularity or any(map(t.is_on, _SELECTIVE)):
        t.put("distributed.selective_activation_checkpointing", True, *flags)


def _records(t: Translation) -> None:
    t.copy("logging.freq", "log-interval", 100)
    if "save-interval" not in t:
        t.put("checkpoint.dump.every", None)
    rows = t.number("eval-iters", 100) * t.size("data.global_batch_size", t.size("data.batch_size"))
    if rows and t.ours["data.split"][1]:
        sources = len(t.ours.get("data.sources", ())) or 1
        t.put("eval.validation.max_steps", -(-rows // sources), "eval-iters")
    else:
        t.put("eval.enabled", False, "eval-iters", "split")
    if t.is_on("profile"):
        start, end = t.number("profile-step-start", 10), t.number("profile-step-end", 12)
        t.put("profiling.profile_warmup", start, "profile-step-start")
        t.put("profiling.profile_steps", end - start, "profile-step-end")
