"""What a LoRA run settles without torch."""

from bytelatent.core.built_ins import RESOLVERS
from bytelatent.pretrained.locate import origin_of
from bytelatent.run.preflight import Preflight


@RESOLVERS.register("lora")
def with_base(run: Preflight) -> Preflight:
    """Its checkpoints may hold only what it trains, and then they name the rest."""
    config = run.config
    if run.saved or not config.lora.saves_only_adapters:
        return run
    return run.with_manifest(base=origin_of(config.init_from, config.seed))
