"""torchtitan's own trainer on GPUs, at its fastest settings, from our weights and on our batches.

That is FSDP in bf16 with weights that stay gathered, compiled blocks and loss, no recomputation,
fused AdamW, cuDNN's attention, expandable segments, and no logging after the first step.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor

import bytelatent as bl
from bytelatent.data.lanes import Mixture
from bytelatent.data.loader import PackedText
from bytelatent.optim.schedule import learning_rate
from bytelatent.parallel.device import kernel_settings
from bytelatent.parallel.world import World
from bytelatent.run.preflight import Preflight, preflight
from scripts.bench import titan

_NAME = "our_llama"  # of the model that is registered with torchtitan, and of its one size


def _their(module: str) -> Any:
    """torchtitan is optional, and its trainer imports only beside a CUDA build of torch."""
    return importlib.import_module(f"torchtitan.{module}")


@contextmanager
def titan_steps(config: bl.RunConfig, updates: int) -> Iterator[Callable[[], Tensor]]:
    """A function that makes one update, and returns its loss without waiting for the GPU."""
    world = World.join()
    run = preflight(config, world.size)
    with kernel_settings(config.distributed, world.device):  # for the allocator's settings
        trainer = _build_trainer(run, world)
        batches = trainer.batch_generator(_our_batches(run, world, updates))
        losses = _keep_losses(trainer)

        def step() -> Tensor:
            trainer.step += 1
            trainer.gc_handler.run(trainer.step)
            trainer.train_step(batches)
            loss = losses.pop()  # this rank's share of the mean
            if world.size > 1:
                dist.all_reduce(loss)
            return loss

        with closing(trainer):
            yield step


def _build_trainer(run: Preflight, world: World) -> Any:
    llama = _their("models.llama3")
    recipe = replace(
        llama.get_train_spec(),
        model_args={_NAME: titan.model_arguments(run)},
        parallelize_fn=llama.parallelize_llama if world.size > 1 else _parallelize_on_one_gpu,
        build_lr_schedulers_fn=lambda optimizers, *_: _our_schedule(optimizers, run.config),
        build_dataloader_fn=None,
        build_tokenizer_fn=None,
        state_dict_adapter=None,
    )
    _their("protocols.train_spec").register_train_spec(_NAME, recipe)
    trainer = _their("train").Trainer(_job_config(run.config))
    trainer.maybe_enable_amp = nullcontext()  # FSDP casts the weights, on one GPU too

    [model] = trainer.model_parts
    with torch.no_grad():
        for name, weight in titan.our_start(run):
            theirs = model.get_parameter(name)
            sharding = theirs.device_mesh, theirs.placements
            theirs.copy_(distribute_tensor(weight, *sharding, src_data_rank=None))
    return trainer


def _job_config(config: bl.RunConfig) -> Any:
    job, optim = _their("config").JobConfig(), config.optim
    job.job.dump_folder = config.dump_dir
    job.model.name = job.model.flavor = _NAME
    job.debug.seed = config.seed
    job.training.local_batch_size = config.data.batch_size
    job.training.seq_len = config.data.seq_len
    job.training.max_norm = optim.clip or float("inf")
    job.optimizer.lr = optim.lr
    job.optimizer.beta1, job.optimizer.beta2 = optim.beta1, optim.beta2
    job.optimizer.eps = optim.epsilon
    job.optimizer.weight_decay = optim.weight_decay

    job.optimizer.implementation = "fused"
    job.compile.enable = True
    job.activation_checkpoint.mode = "none"
    job.parallelism.fsdp_reshard_after_forward = "never"
    job.metrics.log_freq = config.steps
    return job


def _parallelize_on_one_gpu(model: Any, parallel_dims: Any, job: Any) -> Any:
    """By itself, torchtitan would use autocast here, whose residual stream is in fp32."""
    passes = _their("models.llama3.infra.parallelize")
    passes.parallelize_llama(model, parallel_dims, job)  # which only compiles
    passes.apply_fsdp(
        model,
        init_device_mesh("cuda", (1,)),
        param_dtype=torch.bfloat16,
        reduce_dtype=torch.float32,
        pp_enabled=False,
        reshard_after_forward_policy=job.parallelism.fsdp_reshard_after_forward,
    )
    return model


def _our_schedule(optimizers: Any, config: bl.RunConfig) -> Any:
    def ratio(done: int) -> float:
        return learning_rate(config.optim, done, config.steps) / config.optim.lr

    return _their("components.lr_scheduler").LRSchedulersContainer(optimizers, ratio)


def _our_batches(run: Preflight, world: World, updates: int) -> list[tuple[Any, Tensor]]:
    """Made beforehand, so that loading costs torchtitan no time."""
    data = run.config.data.model_copy(update={"load_async": False})
    mixture = Mixture(data, run.corpus.training(), run.corpus.tokenizer, run.config.seed)
    source = PackedText(mixture, world.rank, world.size)
    batches = [batch for _ in range(updates) for batch in source.next_update()]
    return [({"input": batch.tokens}, batch.targets) for batch in batches]


def _keep_losses(trainer: Any) -> list[Tensor]:
    """Each pass appends its loss to this list. The trainer itself only logs them."""
    losses, forward_backward = [], trainer.forward_backward_step

    def keeping(**arguments: Any) -> Tensor:
        loss = forward_backward(**arguments)
        losses.append(loss.detach())
        return loss

    trainer.forward_backward_step = keeping
    return losses
