"""What the planner needs to know of a run."""

from bytelatent.config.layouts import Arrangement
from bytelatent.planning.setting import Setting, anatomy


def setting_of(arrangement: Arrangement, on_gpu: bool = True) -> Setting:
    config, blt = arrangement.config, arrangement.config.model.blt
    return Setting(
        model=config.model,
        data=config.data,
        objective=config.objective,
        optim=config.optim,
        distributed=config.distributed,
        layout=arrangement.layout,
        pipeline=arrangement.pipeline,
        anatomy=anatomy(config.model, config.data.seq_len),
        on_gpu=on_gpu,
        patches=config.patching.room(config.data.seq_len, blt.patcher) if blt else 0,
    )
