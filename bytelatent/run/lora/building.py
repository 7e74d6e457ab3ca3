"""How LoRA takes part in building a run."""

from collections.abc import Iterable

from bytelatent.core.built_ins import FEATURES
from bytelatent.core.protocols import BatchSource
from bytelatent.models.decoder import Decoder
from bytelatent.models.lora.adapters import Adapter, adapt
from bytelatent.models.lora.local_rule import LocalRule
from bytelatent.optim.optimizer import Rule
from bytelatent.parallel.world import World
from bytelatent.pretrained.base import Pretrained
from bytelatent.run.feature import Feature
from bytelatent.run.lora.terminators import warn_of_frozen_terminators
from bytelatent.run.preflight import Preflight
from bytelatent.train.loop import Loop


@FEATURES.register("lora")
class Lora(Feature):
    def adapt(self, model: Decoder, run: Preflight) -> None:
        adapt(model, run.config.lora)

    def check_start(self, start: Pretrained, run: Preflight) -> None:
        if run.plan:
            warn_of_frozen_terminators(start, run.config.lora, run.plan, run.corpus.tokenizer)

    def rules(
        self, model: Decoder, source: BatchSource, run: Preflight, world: World
    ) -> Iterable[Rule]:
        lora = run.config.lora
        local = [each for each in model.modules() if isinstance(each, Adapter) and each.is_local]
        return [LocalRule(list(local), lora.local_lr, lora.local_lr_ratio)] if local else []

    def complete_loop(self, loop: Loop, run: Preflight) -> None:
        if run.config.lora.saves_only_adapters:
            loop.is_saved = run.config.lora.is_trained
