"""The flags of precision, parallelism and memory, and the size of the job that they need."""

import math

from bytelatent.convert.translation import Translation, as_number

_SELECTIVE = (
    "recompute-activations",
    "recompute-norm",
    "recompute-activation-function",
    "recompute-mla-up-proj",
)
# Transformer Engine's recipe -> the nearest of ours.
_FLOAT8 = {"delayed": "tensorwise", "tensorwise": "tensorwise"}
_FLOAT8 |= {"blockwise": "rowwise", "mxfp8": "rowwise"}
_GPUS_PER_NODE = 8


def translate(t: Translation) -> None:
    for part in (_precision, _context, _pipeline, _memory, fit_job, _early_schedule):
        part(t)
    t.put("eval.generator.tp_size", t.size("distributed.tp_size"), "tensor-model-parallel-size")
    t.put("eval.generator.ep_size", t.size("distributed.ep_size"))


def _precision(t: Translation) -> None:
    # fp16 differs from bf16 in rounding only.
    is_half = t.is_on("bf16") or t.is_on("fp16")
    t.put("distributed.model_dtype", "bf16" if is_half else "fp32", "bf16", "fp16")
    if (flag := t.first("o2-gradient", "grad-reduce-in-bf16")) in t:
        t.put("distributed.gradient_dtype", "bf16", flag)
    if t.text(flag := "megatron-fsdp-grad-comm-dtype") == "bf16":
        t.put("distributed.gradient_dtype", "bf16", flag)
    if (flag := t.first("fp8-format", "fp8-hybrid", "fp8-e4m3")) in t:
        recipe = t.choose("distributed.float8", "fp8-recipe", _FLOAT8, "delayed")
        t.credit("distributed.float8", flag)
        if recipe:
            t.notes.append(
                f"torchao's {recipe} float8 stands in for the {t.text('fp8-recipe', 'delayed')} "
                "recipe, and rounds otherwise. Routed experts and the head stay in bf16."
            )


def _context(t: Translation) -> None:
    if t.count(flag := "ds-sequence-parallel-size") > 1:
        t.copy("distributed.cp_size", flag)
    if (context := t.size("distributed.cp_size")) > 1:
        algorithms = {"ulysses_cp_algo": context, "mamba_cp_algo": context}
        algorithms |= {"megatron_cp_algo": 1, "kvallgather_cp_algo": 1, "adaptive_cp_algo": 1}
        for hybrid in ("hybrid_cp_algo", "hybrid_adaptive_cp_algo"):
            algorithms[hybrid] = t.count("ulysses-degree-in-cp")
        t.choose("distributed.ulysses_size", "context-parallel-algo", algorithms)
        if t.text("context-parallel-algo").startswith("hybrid"):
            t.credit("distributed.ulysses_size", "ulysses-degree-in-cp")


def _pipeline(t: Translation) -> None:
    if t.ours.get("distributed.pp_size") == 0:  # BigScience's way to ask for no pipeline
        t.ours["distributed.pp_size"] = 1
    if t.size("distributed.pp_size") == 1:
        return
    t.choose("distributed.pp_schedule", "schedules-method", {"dualpipev": "dual_pipe_v"})
    if t.is_on("enable-zbh1-pipeline"):
        t.put("distributed.pp_schedule", "zero_bubble", "enable-zbh1-pipeline")
    if "noop-layers" in t:
        cuts = ("num-layer-list", "num-layers-per-virtual-pipeline-stage")
        t.skip("The stages are balanced afresh, without the empty layers.", *cuts)
    elif "num-layer-list" in t:
        counts = as_number(t.text("num-layer-list").split(","))
        t.put("distributed.stage_layers", counts, "num-layer-list")
    else:
        t.copy("distributed.layers_per_stage", "num-layers-per-virtual-pipeline-stage")


def _memory(t: Translation) -> None:
    granularity, flags = t.text("recompute-granularity"), ("recompute-granularity", *_SELECTIVE)
    if granularity == "full" or t.is_on("checkpoint-activations"):
        t.put("distributed.full_activation_checkpointing", True, "checkpoint-activations", *flags)
    elif granularity or any(map(t.is_on, _SELECTIVE)):
        t.put("distributed.selective_activation_checkpointing", True, *flags)


def _first_rows(t: Translation) -> int:
    """Of the first update. 0 if they follow from the number of ranks."""
    return int(t.ours.get("data.ramp_up", {}).get("rows", t.size("data.global_batch_size", 0)))


def fit_job(t: Translation) -> None:
    """Examples often leave the job's size to a host file, or give that of a single node."""
    tensor, pipeline, context, expert = (
        t.size(f"distributed.{axis}_size") for axis in ("tp", "pp", "cp", "ep")
    )
    gpus = t.size("launcher.gpus_per_node")
    ranks = t.size("launcher.nodes") * gpus
    data, left_over = divmod(ranks, tensor * pipeline * context)
    if not left_over and ranks % (expert * pipeline) == 0 and _first_rows(t) % data == 0:
        fitting = math.gcd(expert, ranks // (tensor * pipeline))
        if fitting < expert and "distributed.ep_size" not in t.overrides:
            t.ours["distributed.ep_size"] = fitting
            t.notes.append(
                f"distributed.ep_size is {fitting}, not {expert}: here the tensor ranks split each "
                "expert, and do not share the experts out."
            )
    elif not {"launcher.nodes", "launcher.gpus_per_node"} & t.overrides.keys():
        needed = tensor * pipeline * math.lcm(context, expert)
        if "launcher.gpus_per_node" not in t.ours or needed < gpus:
            gpus = math.gcd(needed, _GPUS_PER_NODE)
            t.put("launcher.gpus_per_node", gpus)
        t.put("launcher.nodes", nodes := math.lcm(needed, gpus) // gpus)
        t.notes.append(f"The job has {nodes} node(s) of {gpus} GPU(s), the fewest for its layout.")
    if t.size("launcher.nodes") > 1:
        t.ours.setdefault("launcher.name", "slurm")


def _early_schedule(t: Translation) -> None:
    """1F1B needs a microbatch for each stage, which the first updates of a ramp-up may lack."""
    ranks = t.size("launcher.nodes") * t.size("launcher.gpus_per_node")
    pipeline_ranks = ranks // (t.size("distributed.tp_size") * t.size("distributed.cp_size"))
    is_short = _first_rows(t) < pipeline_ranks * t.size("data.batch_size")
    if "data.ramp_up" in t.ours and t.size("distributed.pp_size") > 1 and is_short:
        t.put("distributed.pp_schedule", "gpipe")
