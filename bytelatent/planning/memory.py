"""Estimates the bytes in a rank's tensors at their peak."""

from bytelatent.models.stage import Stage
from bytelatent.planning.head_memory import loss_workspace, saved_by_head
from bytelatent.planning.setting import BYTES, Setting

# Kind -> bytes.
Memory = dict[str, float]

# On an H100, torch keeps 32 MiB for the forward pass's thread, and as much for the backward's.
_CUBLAS_WORKSPACES = 2 * 32 * 2**20


def peak_memory(setting: Setting, rank: int) -> Memory:
    """Of a pipeline rank, at its fullest: the loss, the backward pass's end, or after that."""
    config, layout, value = setting.distributed, setting.layout, setting.value_bytes
    blocks, rest = setting.parameters_of(rank)
    held, largest = sum(blocks) + rest, max(blocks, default=0)
    shard, gradient = setting.shard_of(rank), BYTES[config.gradient_dtype]
    moments = 0 if config.offload_optimizer else setting.moment_bytes
    state = {"weights": setting.weight_bytes * shard, "optimizer": moments * shard}
    if others := sum(estimate.resident(setting, rank) for estimate in setting.estimates):
        state["other models"] = others

    if layout.ranks == 1:
        gradients, gathered = gradient * held, value * held * (value < 4)
    elif layout.pipeline > 1:
        gradients, gathered = max(gradient * held, 4 * shard), value * held
    else:
        holds_gradients = config.reduce_each_microbatch is False
        holds_gradients = holds_gradients and setting.pipeline.microbatches > 1
        gradients = max(gradient * held * holds_gradients, 4 * shard)
        keeps_weights = layout.shards == 1 or config.reshard_after_forward is False
        gathered = value * (held if keeps_weights else rest + 3 * largest)
    table = setting.anatomy.vocabulary.on_each_of(layout.tensor) * bool(rest)
    has_head = any(stage.is_last for stage in setting.stages_of(rank))
    # A table's gradient comes only at the end, when the activations are gone.
    in_a_block = value * max(setting.blocks_of(rank), default=0) + _block_workspace(setting)
    at_the_head = loss_workspace(setting) * has_head
    is_tied, is_sharded = setting.model.weight_tying, layout.ranks > 1
    has_separate_head = setting.model.network.has_separate_head and not is_tied
    if is_sharded and layout.pipeline == 1 and has_separate_head:
        # FSDP reduces this head by itself, from a copy of its gradient, and then frees it.
        at_the_head, rest = max(at_the_head, gradient * table), rest - table
    at_the_loss = {
        "gradients": gradients * (setting.pipeline.microbatches > 1),
        "gathered weights": gathered,
        "activations": _activations(setting, rank),
        "buffers": _transfers(setting, rank) + max(at_the_head, in_a_block),
    }
    # The embedding's gradient is formed whole, and FSDP copies it to reduce it.
    reducing = (value + gradient) * max(rest, largest) * is_sharded
    if is_tied and is_sharded:  # The head's gradient and the embedding's are added into a third.
        reducing = max(reducing, 3 * value * table)
    at_the_end = {
        "gradients": gradients,
        "gathered weights": gathered if layout.pipeline > 1 else gathered * rest / held,
        "activations": 0.0,
        "buffers": _transfers(setting, rank) + max(reducing, 4 * table),
    }
    moments_of_a_step = [at_the_loss, at_the_end]
    for estimate in setting.estimates:
        if (workspace := estimate.between_updates(setting)) is not None:
            between_updates = {
                "gradients": 4 * shard,  # The last update's are still there.
                "gathered weights": 0.0,
                "activations": 0.0,
                "buffers": workspace,
            }
            moments_of_a_step.append(between_updates)
    fullest = max(moments_of_a_step, key=lambda kinds: sum(kinds.values()))
    fullest["buffers"] += _CUBLAS_WORKSPACES * setting.on_gpu
    return state | fullest


def _activations(setting: Setting, rank: int) -> float:
    stages = setting.stages_of(rank)
    each = sum(saved_by_stage(setting, stage) for stage in stages) / len(stages)
    passes = _passes_in_flight(setting, rank)
    heads = -(-passes // len(stages)) if setting.pipeline.schedule == "gpipe" else 1
    each += sum(estimate.saved_by_pass(setting) for estimate in setting.estimates)
    return each * passes + saved_by_head(setting) * heads * any(s.is_last for s in stages)


def _passes_in_flight(setting: Setting, rank: int) -> int:
    """Forward passes of a stage whose backward pass has not yet ended."""
    pipeline = setting.pipeline
    batches, ranks, stages = pipeline.microbatches, pipeline.ranks, len(setting.stages_of(rank))
    looping = (stages - 1) * (batches // max(1, batches // ranks))
    most = {
        "gpipe": batches,
        "1f1b": ranks - rank,
        "interleaved_1f1b": looping + 2 * (ranks - rank) - 1,
        "zero_bubble": looping + ranks,
        "zero_bubble_v": 2 * ranks,
        "dual_pipe_v": 2 * ranks + 1,
    }
    return min(most[pipeline.schedule], batches * stages)


def saved_by_stage(setting: Setting, stage: Stage) -> float:
    config, model = setting.distributed, setting.model

    def saved_by(layer: int, is_recomputed: bool) -> float:
        recomputation = config.recomputation_of(layer) if is_recomputed else None
        if recomputation == "full":
            return setting.stream_bytes
        if recomputation == "selective":
            return _saved_selectively(setting, layer)
        has_copies = setting.on_gpu and config.fuses(layer)
        return _saved_by_block(setting, layer) + _joined_weights(setting, layer) * has_copies

    blocks = sum(saved_by(layer, is_recomputed=True) for layer in stage.layers)
    if stage.is_last and model.mtp.has_blocks:  # Each is like the last, with a wider input.
        like_last = saved_by(model.n_layers - 1, config.recompute_layers is None)
        blocks += model.mtp.depth * (like_last + 3 * setting.stream_bytes)
    return blocks * (not config.offload_activations) + _mask(setting) * bool(stage.layers)


def _joined_weights(setting: Setting, layer: int) -> float:
    """The copies that a fused block keeps of its projections, where it has the tokens for them."""
    model, tensor = setting.model, setting.layout.tensor
    joins_qkv = model.mla is None and model.may_attend(layer)
    qkv = (model.n_heads + 2 * model.kv_heads) * model.head_width * joins_qkv
    gate_and_up = 2 * model.shared_width * model.ffn_gated * model.has_feed_forward(layer)
    widths = [qkv / tensor, gate_and_up / tensor]
    outputs = sum(width for width in widths if 2 * setting.tokens >= width)
    return outputs * model.dim * setting.value_bytes


def _saved_by_block(setting: Setting, layer: int) -> float:
    model, tensor, value = setting.model, setting.layout.tensor, setting.value_bytes
    is_fused = setting.distributed.compile
    # A CPU's RMSNorm is several operations in fp32, and keeps what lies between them.
    norm = 1.0 if is_fused or setting.on_gpu or model.norm == "layer" else 8 / value
    dropout = bool(model.residual_dropout) * (1 / value if is_fused or setting.on_gpu else 1)
    # What a compiled block's matmuls take is formed again, unless it came from other ranks.
    is_lean = is_fused and setting.layout.expert == 1
    streams = (1 + model.post_norms) * norm + dropout + tensor * (not is_lean or tensor > 1)
    around_a_branch, own_tokens = streams * setting.stream_bytes, setting.tokens / tensor

    saved = 0.0
    if model.may_attend(layer):
        heads = (model.n_heads + model.kv_heads) * (2 + norm * bool(model.qk_norm))
        heads += model.n_heads * ((setting.layout.ulysses > 1) + model.attention_gate)
        saved += around_a_branch + own_tokens * value * heads * model.head_width
        saved += _scores(setting) * (setting.layout.ring == 1)
    elif options := model.mixer_options.get(model.mixer_of(layer)):
        saved += around_a_branch + own_tokens * options.saved_bytes(value, is_fused)
    if model.has_feed_forward(layer):
        projections = 1 + model.ffn_gated
        hidden = projections if is_lean else 2 * projections + model.is_sparse
        copies = model.copies_of_tokens * (not is_lean) * tensor * setting.stream_bytes
        saved += around_a_branch + copies + own_tokens * value * hidden * model.active_width
    return saved


def _saved_selectively(setting: Setting, layer: int) -> float:
    model, tensor = setting.model, setting.layout.tensor
    also, attends = setting.distributed.recompute_operations, model.may_attend(layer)
    widths = model.n_heads * model.head_width * (attends and "attention" not in also)
    if "matmul" not in also:
        if attends:
            widths += (model.n_heads + 2 * model.kv_heads) * model.head_width + model.dim * tensor
        elif options := model.mixer_options.get(model.mixer_of(layer)):
            widths += options.projected_width + model.dim * tensor * model.has_feed_forward(layer)
        if model.has_feed_forward(layer):
            widths += (1 + model.ffn_gated) * model.active_width
            widths += (1 + model.copies_of_tokens) * model.dim * tensor
    return setting.stream_bytes + setting.tokens * setting.value_bytes * widths / tensor


def _scores(setting: Setting) -> float:
    """Held only where no fused kernel has all that the model asks for."""
    model, ring = setting.model, setting.layout.ring
    is_unfused = bool(model.attention_softcap or model.attention_sinks or ring > 1)
    has_dropout = bool(model.attention_dropout)
    are_held = (is_unfused and has_dropout) if setting.on_gpu else (is_unfused or has_dropout)
    pairs = setting.tokens * setting.data.seq_len / ring * model.n_heads / setting.layout.tensor
    return 4 * (1 + 2 * has_dropout + is_unfused) * pairs * are_held


def _mask(setting: Setting) -> float:
    """One for all blocks. On a GPU, FlexAttention needs none, but it has no dropout."""
    model, layout = setting.model, setting.layout
    if model.positions != "alibi" or (setting.on_gpu and not model.attention_dropout):
        return 0
    pairs = setting.tokens * setting.data.seq_len * (1 if layout.ring == 1 else 0.6)
    return setting.value_bytes * pairs * model.n_heads / layout.tensor


def _block_workspace(setting: Setting) -> float:
    """During one block's backward pass: its widest gradients, and what it has recomputed."""
    config, model = setting.distributed, setting.model
    is_rebuilt = config.offload_activations or any(
        map(config.recomputation_of, range(model.n_layers))
    )
    widest = 2 * setting.tokens * setting.value_bytes * model.active_width / setting.layout.tensor
    for options in model.mixer_options.values():  # A scan's gradients are as large as it is.
        of_a_token = options.saved_bytes(setting.value_bytes, config.compile)
        widest = max(widest, setting.tokens * of_a_token / setting.layout.tensor)
    rebuilt = 0.0
    if is_rebuilt:
        rebuilt = max(_saved_by_block(setting, layer) for layer in range(model.n_layers))
    return rebuilt + max(widest, _scores(setting))


def _transfers(setting: Setting, rank: int) -> float:
    """torch keeps a buffer for all that a stage receives in an update."""
    ends = sum(2 - stage.is_first - stage.is_last for stage in setting.stages_of(rank))
    streams = 1 + setting.model.residual_scalars
    return ends * setting.pipeline.microbatches * streams * setting.stream_bytes
