"""An objective's own figures on held-out examples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from bytelatent.checkpoint.store import Manifest
from bytelatent.core.batch import Batch
from bytelatent.core.seeds import derive_seed
from bytelatent.data.examples.loader import to_batch
from bytelatent.data.examples.plan import Plan
from bytelatent.data.sources import Source
from bytelatent.generation.batching import batches_by_length
from bytelatent.generation.config import GeneratorConfig
from bytelatent.generation.text_model import TextModel
from bytelatent.objectives.building import build_objective
from bytelatent.objectives.online_config import Online
from bytelatent.parallel.world import World
from bytelatent.posttrain.judging import run
from bytelatent.posttrain.parts import build_judge, completer_of, sampling_of
from bytelatent.posttrain.recipe import Recipe
from bytelatent.posttrain.reference import log_probs, with_reference
from bytelatent.posttrain.rewards import RewardFunction
from bytelatent.posttrain.rollout_log import mean_reward, reward_figures, turn_figures
from bytelatent.posttrain.rollout_queue import question_in
from bytelatent.posttrain.sampling import Order
from bytelatent.pretrained.loading import load_decoder, working_apart
from bytelatent.pretrained.references import reference_of

_MOST_TOKENS = 4096  # in a batch, whose mask may be dense


@dataclass(frozen=True)
class ExampleValidation:
    source: Source
    recipe: Recipe
    manifest: Manifest
    holding: GeneratorConfig
    reward: RewardFunction | None = None

    def __call__(self, model: TextModel, limit: int | None, world: World) -> dict[str, float]:
        with world.together():
            plan = self.recipe.plan({self.source.name: self.source}, held_out=True)
        rows = range(len(plan))[:limit]
        if isinstance(self.recipe.objective, Online):
            return self._rewards(self.recipe.objective, plan, rows, model, world)

        def batch_of(rows: Sequence[int]) -> Batch:
            examples = {row: plan.examples_of(row) for row in rows}
            return to_batch(examples, max(len(example) for [example] in examples.values()))

        mine = rows[world.data_rank :: world.layout.data]
        lengths = [len(plan.examples_of(row)[0]) for row in mine]
        groups = batches_by_length(lengths, min(model.max_tokens, _MOST_TOKENS))
        batches = [batch_of([mine[n] for n in numbers]) for numbers in groups]
        return self._terms(self._referenced(batches, model, world), batch_of([0]), model, world)

    def _referenced(self, batches: list[Batch], model: TextModel, world: World) -> list[Batch]:
        if self.manifest.reference is None:
            return batches
        with world.together():
            parts = reference_of(self.manifest)
        stored = replace(parts.base, model=parts.model, open_weights=parts.merged)
        reference = replace(model, decoder=load_decoder(stored, self.holding, world))
        with working_apart(reference.decoder, world):
            return [with_reference(b, run(reference, b, log_probs).cpu()) for b in batches]

    def _terms(
        self, batches: list[Batch], spare: Batch, model: TextModel, world: World
    ) -> dict[str, float]:
        recipe, shape = self.recipe, model.decoder.config
        objective = build_objective(recipe.objective, shape, recipe.tokenizer, recipe.seed)
        sums, counts = Counter[str](), Counter[str]()
        # An objective's batch may take several passes through the blocks.
        idle = partial(run, model, objective.prepare(spare), lambda *_: None)
        with working_apart(model.decoder, world, idle):
            for batch in map(objective.prepare, batches):
                counts.update(objective.counts(batch))
                sums.update({n: s.item() for n, s in run(model, batch, objective.sums).items()})
        shares = world.gather_over_data((sums, counts))
        terms = {
            name: sum(s[name] for s, _ in shares) / (sum(c[name] for _, c in shares) or 1)
            for name in shares[0][1]
        }
        return terms | {"loss": sum(terms[name] * w for name, w in objective.weights.items())}

    def _rewards(
        self, config: Online, plan: Plan, rows: range, model: TextModel, world: World
    ) -> dict[str, float]:
        """Of one sample for each prompt, with the same random numbers at every step."""
        questions = [question_in(plan, row, self.recipe.data.prompts_as_chat) for row in rows]
        orders = [
            Order(question.tokens, derive_seed(0, "held out", number), question.task)
            for number, question in enumerate(questions)
        ]
        completions = completer_of(config)(model, world, sampling_of(config.rollout), orders)
        judge = build_judge(config, self.reward, world)
        verdicts = judge(list(zip(questions, completions, strict=True)))
        figures = reward_figures(verdicts) if len(judge.names) > 1 else mean_reward(verdicts)
        figures["length"] = fmean(len(each.tokens) for each in completions)
        return figures | turn_figures(completions)
