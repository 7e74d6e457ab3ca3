"""Estimates the activations of a BLT's encoder, latent transformer and cross-attention."""

from dataclasses import replace

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import ESTIMATES
from bytelatent.models.stage import Stage
from bytelatent.planning.estimates import Estimate
from bytelatent.planning.memory import saved_by_stage
from bytelatent.planning.setting import Setting


@ESTIMATES.register("blt")
class OtherStacks(Estimate):
    def __init__(self, config: RunConfig) -> None:
        assert config.model.blt is not None
        self.blt = config.model.blt
        self.patches = config.patching.room(config.data.seq_len, self.blt.patcher)

    def saved_by_pass(self, setting: Setting) -> float:
        model = setting.model
        rows_of_patches = setting.data.model_copy(update={"seq_len": self.patches})
        stacks = [
            replace(setting, model=model.of_stack("encoder")),
            replace(setting, model=model.of_stack("latent"), data=rows_of_patches),
        ]
        in_blocks = sum(saved_by_stage(each, Stage(range(each.model.n_layers))) for each in stacks)

        crossings = 1 + (model.n_layers if self.blt.read_in_every_layer else 1)
        is_recomputed = setting.distributed.recomputation_of(None) == "full"
        streams = 1 if is_recomputed else 4 + 2 * self.blt.vectors_per_patch
        return in_blocks + crossings * streams * setting.stream_bytes
