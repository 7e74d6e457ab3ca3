"""The student's divergence from its teacher on held-out examples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from bytelatent.checkpoint.store import Manifest
from bytelatent.core.batch import Batch
from bytelatent.core.protocols import Reading
from bytelatent.core.seeds import derive_seed
from bytelatent.data.examples.example import Example
from bytelatent.data.examples.loader import to_batch
from bytelatent.data.sources import Source
from bytelatent.generation.batching import batches_by_length
from bytelatent.generation.config import GeneratorConfig
from bytelatent.generation.text_model import TextModel
from bytelatent.objectives.distillation import Distillation
from bytelatent.objectives.distillation_config import DistillConfig
from bytelatent.parallel.world import World
from bytelatent.posttrain.judging import run
from bytelatent.posttrain.parts import sampling_of
from bytelatent.posttrain.recipe import Recipe
from bytelatent.posttrain.sampling import Order, complete
from bytelatent.posttrain.student_samples import prompt_of, with_reply
from bytelatent.posttrain.teacher import Teacher
from bytelatent.pretrained.loading import load_decoder, working_apart
from bytelatent.run.distillation.layouts import check_teacher_is_held
from bytelatent.run.distillation.resolving import teacher_of

_MOST_TOKENS = 4096  # in a batch, whose mask may be dense


@dataclass(frozen=True)
class DivergenceValidation:
    """`loss` is the replies' cross-entropy, as in sft and on text, so that such runs compare.

    Where the run reads no replies, it is the divergence on one sample for each prompt.
    """

    source: Source
    recipe: Recipe
    objective: DistillConfig
    manifest: Manifest
    generator: GeneratorConfig

    def __call__(self, model: TextModel, limit: int | None, world: World) -> dict[str, float]:
        with world.together():
            plan = self.recipe.plan({self.source.name: self.source}, held_out=True)
        examples = [plan.examples_of(row)[0] for row in range(len(plan))[:limit]]
        has_labels = self.objective.reads != "prompts"
        if not has_labels:
            examples = self._with_samples(examples, model, world)
        mine = examples[world.data_rank :: world.layout.data]
        batches = self._teacher(model, world).teach(_in_batches(mine, model.max_tokens))

        label_weight = 1.0 if has_labels else 0.0  # Any weight has the cross-entropy summed too.
        objective = Distillation(self.objective.model_copy(update={"label_weight": label_weight}))
        totals = Counter[str](dict.fromkeys([*objective.weights, "tokens"], 0))
        with working_apart(model.decoder, world):
            for batch in batches:
                sums = run(model, batch, objective.sums)
                totals.update({name: total.item() for name, total in sums.items()})
                totals.update(tokens=int(batch.loss_weights.sum()))
        sums_of_all = world.sum_over_data(totals)
        means = {name: sums_of_all[name] / max(1, sums_of_all["tokens"]) for name in totals}
        return {
            "loss": means["cross_entropy" if has_labels else "divergence"],
            "divergence": means["divergence"],
        }

    def _with_samples(
        self, examples: Sequence[Example], model: TextModel, world: World
    ) -> list[Example]:
        """With the same random numbers at every step."""
        sampling = sampling_of(self.objective.rollout.as_rollout())
        prompts = [prompt_of(example) for example in examples]
        orders = [Order(prompt, derive_seed(0, "held out", n)) for n, prompt in enumerate(prompts)]
        completions = complete(model, world, sampling, orders)
        return [
            with_reply(prompt, completion.tokens)
            for prompt, completion in zip(prompts, completions, strict=True)
        ]

    def _teacher(self, student: TextModel, world: World) -> Teacher:
        """Collective. It is held as the student is."""
        with world.together():
            stored = teacher_of(self.manifest, self.objective)
            check_teacher_is_held(stored.model, self.generator, world.size)
        generator = self.generator.model_copy(update={"draft_tokens": None, "max_seqlen": None})
        teacher = replace(student, decoder=load_decoder(stored, generator, world))

        def forward(batches: Sequence[Batch], read: Reading) -> list[Tensor]:
            with working_apart(teacher.decoder, world):
                return [run(teacher, batch, read) for batch in batches]

        sizes = teacher.decoder.vocab_size, student.decoder.vocab_size
        return Teacher(forward, *sizes, is_sharded=world.size > 1)


def _in_batches(examples: Sequence[Example], max_tokens: int) -> list[Batch]:
    lengths = [len(example) for example in examples]
    return [
        to_batch({n: [examples[n]] for n in numbers}, max(lengths[n] for n in numbers))
        for numbers in batches_by_length(lengths, min(max_tokens, _MOST_TOKENS))
    ]
