"""The run that trains an entropy model for a BLT which is given none."""

from bytelatent.config.layouts import changed
from bytelatent.config.schema import RunConfig
from bytelatent.parallel.config import DistributedConfig
from bytelatent.run.preflight import Preflight


def entropy_run_of(run: Preflight) -> RunConfig | None:
    config, patching, blt = run.config, run.config.patching, run.config.model.blt
    has_one = run.resumes or config.init_from or patching.entropy_model
    if has_one or not (blt and blt.patcher.needs_entropies):
        return None
    distributed = changed(config.distributed, {"recompute_layers": None})
    if patching.entropy_on_one_rank:
        distributed = DistributedConfig(model_dtype=distributed.model_dtype)
    steps = patching.entropy_steps
    own = RunConfig(
        name=f"{config.name}_entropy",
        dump_dir=str(run.folder.entropy),
        steps=steps,
        seed=config.seed,
        plugins=config.plugins,
        model=run.manifest.model.of_stack("entropy"),
        data=config.data,
        objective=config.objective,
        distributed=distributed,
        logging=config.logging,
        resume=config.resume,
        stop=changed(config.stop, {"every_steps": None}),
    )
    schedule = {"optim.lr": patching.entropy_lr, "optim.warmup": steps // 20}
    saving = {"checkpoint.dump.keep": 2, "checkpoint.eval.every": None, "eval.enabled": False}
    return changed(own, schedule | saving)
