"""The sections that say where a run computes, in which precision, and when it saves."""

from bytelatent.convert.tables import BLOCK_SCALED
from bytelatent.convert.translation import Translation

_PRECISIONS = {"bfloat16": "bf16", "bf16": "bf16", "float16": "bf16", "float32": "fp32"}
_STRATEGIES = {"fsdp2": "full_shard", "megatron_fsdp": "full_shard", "ddp": "no_shard"}
_SCHEDULES = {
    "1f1b": "1f1b",
    "gpipe": "gpipe",
    "interleaved1f1b": "interleaved_1f1b",
    "interleavedzerobubble": "zero_bubble",
    "zbvzerobubble": "zero_bubble_v",
    "dualpipev": "dual_pipe_v",
}
_GPUS_PER_NODE = 8
_SHORTEST_TIMEOUT_MINUTES = 10


def translate(t: Translation) -> None:
    t.choose("distributed.fsdp_type", "distributed.strategy", _STRATEGIES)
    _precision(t)
    _speed_and_memory(t)
    if t.size("distributed.pp_size") > 1:
        _pipeline(t)
    if (experts := t.size("distributed.ep_size")) > 1:
        t.put("eval.generator.ep_size", experts, "distributed.ep_size")
        t.put("eval.generator.fsdp_type", "no_shard", "distributed.ep_size")
    _launcher(t)
    _intervals(t)


def _precision(t: Translation) -> None:
    t.choose("distributed.model_dtype", "distributed.mp_policy.param_dtype", _PRECISIONS)
    t.choose("distributed.gradient_dtype", "distributed.mp_policy.reduce_dtype", _PRECISIONS)
    if t.is_on("fp8.enabled"):
        recipes = {name: name for name in ("tensorwise", "rowwise")}
        t.choose("distributed.float8", "fp8.recipe_name", recipes, "tensorwise")
        t.credit("distributed.float8", "fp8.enabled")
    recipe, experts = "model.backend.te_fp8.recipe", "model.backend.experts"
    if t.text(recipe) in ("block", "mxfp8") or t.text(experts).endswith("mxfp8"):
        t.put("distributed.float8", "rowwise", t.first(recipe, experts))
        t.notes.append(BLOCK_SCALED)
    elif t.has_section("model.backend.te_fp8"):
        t.choose("distributed.float8", recipe, {"current": "tensorwise"}, "current")


def _speed_and_memory(t: Translation) -> None:
    recompute = t.first(
        "distributed.activation_checkpointing", "distributed_config.activation_checkpointing"
    )
    mode = str(t.theirs.get(recompute)).lower()
    if mode == "selective":
        t.put("distributed.selective_activation_checkpointing", True, recompute)
    elif mode == "full" or t.is_on(recompute):
        t.put("distributed.full_activation_checkpointing", True, recompute)
    switches = ("compile.enabled", "distributed.enable_compile")
    t.put("distributed.compile", any(map(t.is_on, switches)), *switches)
    overlap = "distributed.enable_async_tensor_parallel"
    if t.is_on(overlap) and t.ours["distributed.compile"] and t.size("distributed.tp_size") > 1:
        t.put("distributed.async_tp", True, overlap)


def _pipeline(t: Translation) -> None:
    section = "distributed.pipeline"
    t.copy("data.batch_size", f"{section}.pp_microbatch_size", 1)
    t.skip("A pipeline takes all microbatches at once.", "step_scheduler.local_batch_size")
    if (key := f"{section}.pp_schedule") in t:
        t.theirs[key] = t.text(key).lower()
    t.choose("distributed.pp_schedule", key, _SCHEDULES)
    t.copy("distributed.layers_per_stage", f"{section}.layers_per_stage")
    t.copy("distributed.round_stages", f"{section}.round_virtual_stages_to_pp_multiple")


def _launcher(t: Translation) -> None:
    """A recipe seldom says how many GPUs it had, so this is often the least that it needs."""
    tensor, context, pipeline, experts, copies = (
        t.size(f"distributed.{key}")
        for key in ("tp_size", "cp_size", "pp_size", "ep_size", "dp_replicate")
    )
    holders = max(max(t.count("distributed.dp_size"), copies) * context, experts)
    ranks = tensor * pipeline * holders
    nodes_key = t.first("benchmark.num_nodes", "skypilot.num_nodes", "ci.nodes")
    if nodes_key in t and "distributed.dp_size" not in t:
        ranks = max(ranks, t.count(nodes_key) * _gpus_of_a_node(t))
    elif "distributed.dp_size" not in t and "launcher.gpus_per_node" not in t.overrides:
        t.notes.append(
            f"The recipe gives no number of GPUs, so this has the fewest, {ranks}. apps.plan "
            "tells whether the model fits, and launcher.gpus_per_node and launcher.nodes add more."
        )
    nodes, keys = -(-ranks // _GPUS_PER_NODE), (nodes_key, "distributed.dp_size")
    t.put("launcher.name", "slurm" if nodes > 1 else "local", *keys)
    t.put("launcher.nodes", nodes, *keys)
    t.put("launcher.gpus_per_node", min(ranks, _GPUS_PER_NODE), *keys)


def _gpus_of_a_node(t: Translation) -> int:
    count = t.text("skypilot.accelerators").partition(":")[2]  # as in H100:2
    return int(count) if count.isdecimal() else t.count("ci.nproc_per_node", _GPUS_PER_NODE)


def _intervals(t: Translation) -> None:
    t.copy("logging.freq", "step_scheduler.log_remote_every_steps", 1)
    t.copy("checkpoint.dump.every", "step_scheduler.ckpt_every_steps", 100)
    # Automodel also validates whenever it saves.
    validations = t.first("step_scheduler.val_every_steps", "step_scheduler.ckpt_every_steps")
    t.copy("checkpoint.eval.every", validations, 100)
    if not t.is_on("checkpoint.enabled", True):  # A run always saves.
        t.put("checkpoint.dump.keep", 1, "checkpoint.enabled")
        t.put("checkpoint.eval.keep", 1, "checkpoint.enabled")
    timeout = "dist_env.timeout_minutes"
    if t.number(timeout) >= _SHORTEST_TIMEOUT_MINUTES:
        t.copy("distributed.timeout_minutes", timeout)
    else:
        t.skip("Ranks may have to wait longer while weights and data are fetched.", timeout)
