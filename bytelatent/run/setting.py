"""What the planner needs to know of a run."""

from bytelatent.config.layouts import Arrangement
from bytelatent.core.built_ins import ESTIMATES
from bytelatent.planning.setting import Setting, anatomy


def setting_of(arrangement: Arrangement, on_gpu: bool = True) -> Setting:
    config = arrangement.config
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
        estimates=[estimate(config) for estimate in ESTIMATES.among(config.features)],
    )
