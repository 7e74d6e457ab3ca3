"""Settings that are allowed, but will not do in this run what they seem to."""

from collections.abc import Iterator

from bytelatent.config.schema import RunConfig


def idle_settings(config: RunConfig, has_gpu: bool) -> Iterator[str]:
    """A warning for each."""
    distributed, model, profiling = config.distributed, config.model, config.profiling
    data, objective = config.data, config.objective
    for key in distributed.idle_keys:
        yield f"distributed.{key} does nothing in this layout."
    for _, section in config.named_sections():
        yield from section.caveats()
    if not has_gpu and (distributed.offload_activations or distributed.offload_optimizer):
        yield "Without a GPU, offloading only makes copies and frees no memory."
    if distributed.fuse_kernels and not (
        has_gpu and any(map(distributed.fuses, range(model.n_layers)))
    ):
        yield "distributed.fuse_kernels needs a GPU and compile, without float8 or recomputation."
    if not has_gpu and model.attn_impl in ("cudnn", "flash"):
        yield f"Without a GPU, model.attn_impl={model.attn_impl} is the same as sdpa."
    if data.num_workers > 1 and not (data.load_async and objective.reads == "text"):
        yield "data.num_workers is only for pretraining with data.load_async=true."
    too_long = f"is longer than steps={config.steps}, so"
    if config.optim.warmup > config.steps:
        yield f"optim.warmup={config.optim.warmup} {too_long} the rate never reaches optim.lr."
    if data.ramp_up and data.ramp_up.steps > config.steps:
        yield f"data.ramp_up.steps {too_long} the batch never gets whole."
    if profiling.run and min(profiling.mem_warmup, profiling.profile_warmup) >= config.steps:
        yield f"Each warm-up in profiling {too_long} nothing is recorded."
