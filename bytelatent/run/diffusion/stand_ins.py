"""Block diffusion on the emulated GPU."""

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import STAND_INS
from bytelatent.objectives.config import BlockDiffusionConfig
from bytelatent.run.stand_in import StandIn


@STAND_INS.register("diffusion")
class AllRowsTwice(StandIn):
    def changes(self, config: RunConfig) -> dict[str, object]:
        """Chance decides which rows are denoised twice. In the fullest update, all are."""
        diffusion, objective = config.model.diffusion, config.objective
        assert diffusion is not None and isinstance(objective, BlockDiffusionConfig)
        if diffusion.self_conditioning and objective.self_conditioning_rate:
            return {"objective.self_conditioning_rate": 1.0}
        return {}
