"""Our models as an lm-eval back end."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from os.path import commonprefix
from typing import Any, TypeVar

import lm_eval
from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from bytelatent.core.errors import UserError
from bytelatent.core.files import Row
from bytelatent.core.seeds import derive_seed
from bytelatent.evaluation.config import EvalConfig, TaskSpec
from bytelatent.evaluation.task_files import name_of
from bytelatent.evaluation.tasks import TaskLoader
from bytelatent.generation.config import Sampling
from bytelatent.generation.scoring import Request
from bytelatent.generation.text_model import TextModel
from bytelatent.parallel.world import World
from bytelatent.pretrained.loading import working_apart

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer")
_BOOTSTRAP_SAMPLES = 1000


class HarnessModel(LM):
    """Every rank is given all requests, answers its share, and returns all answers.

    lm-eval's own way of sharing them fails when a rank is left without a document.
    """

    def __init__(self, model: TextModel, world: World) -> None:
        super().__init__()
        self._model, self._world = model, world

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        def answer(mine: Sequence[Instance]) -> Sequence[tuple[float, bool]]:
            return self._model.score([encode_pair(self._model, *each.args) for each in mine])

        return self._share(requests, answer)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        def answer(mine: Sequence[Instance]) -> Sequence[float]:
            start, encode = [self._model.start_id], self._model.tokenizer.encode
            scores = self._model.score([Request(start, encode(each.args[0])) for each in mine])
            return [score.log_prob for score in scores]

        return self._share(requests, answer)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        def answer(mine: Sequence[Instance]) -> Sequence[str]:
            by_settings = defaultdict(list)
            repeats: Counter[object] = Counter()
            for number, each in enumerate(mine):
                repeats[identity := (each.task_name, each.doc_id, each.idx)] += 1
                seed = derive_seed(repeats[identity], *identity)
                settings = _sampling(each.task_name, each.args[1]).model_dump_json()
                by_settings[settings].append((number, each.args[0], seed))
            texts: dict[int, str] = {}
            for settings, group in by_settings.items():
                numbers, prompts, seeds = zip(*group, strict=True)
                sampling = Sampling.model_validate_json(settings)
                texts.update(
                    zip(numbers, self._model.generate(prompts, sampling, seeds), strict=True)
                )
            return [texts[number] for number in range(len(mine))]

        return self._share(requests, answer)

    def _share(
        self, requests: list[Instance], answer: Callable[[Sequence[Instance]], Sequence[Answer]]
    ) -> list[Answer]:
        # By document, so that choices that share a context stay together.
        world = self._world
        owners = [(each.doc_id or 0) % world.layout.data for each in requests]
        mine = [
            each for each, owner in zip(requests, owners, strict=True) if owner == world.data_rank
        ]
        with working_apart(self._model.decoder, world):
            answers = answer(mine)
        by_rank = [iter(each) for each in world.gather_over_data(answers)]
        return [next(by_rank[owner]) for owner in owners]


def encode_pair(model: TextModel, context: str, continuation: str) -> Request:
    """Tokenizes the two as one text, and cuts it where lm-eval's own back ends do."""
    whole = model.encode_context(context + continuation)
    stem = model.encode_context(context.rstrip())  # a space belongs to the word after it
    if not context.strip() and not model.add_bos:
        return Request(stem, model.tokenizer.encode(context + continuation))
    if len(whole) > len(stem):
        return Request(stem, whole[len(stem) :])
    if not continuation:
        return Request(stem, [])
    # A token straddles the join and swallows the answer, which would then score as certain.
    shared = min(len(commonprefix([stem, whole])), len(whole) - 1)
    return Request(whole[:shared] or [model.start_id], whole[shared:])


def _sampling(task: str | None, options: dict[str, Any]) -> Sampling:
    """Reads lm-eval's `generation_kwargs`."""
    options = dict(options)
    until = options.pop("until", None) or []
    limits = [options.pop(key, None) for key in ("max_gen_toks", "max_new_tokens", "max_tokens")]
    do_sample = options.pop("do_sample", None)
    temperature = options.pop("temperature", 1.0 if do_sample else 0.0)
    top_k, top_p = options.pop("top_k", None), options.pop("top_p", None)
    if options.get("num_beams") == 1:
        del options["num_beams"]
    if options:
        raise UserError(
            f"The task {task} asks for generation with {options}, which is not supported. "
            f"Name it as {{task: {task}, generation_kwargs: ...}} without them."
        )
    return Sampling(
        max_new_tokens=next(filter(None, limits), 256),
        temperature=0.0 if do_sample is False else temperature,
        top_k=top_k if top_k and top_k > 0 else None,
        top_p=top_p or 1.0,
        stop=list(filter(None, [until] if isinstance(until, str) else until)),
    )


def run_harness(model: TextModel, config: EvalConfig, world: World) -> Iterator[list[Row]]:
    """For each task, a row for each figure. One that fails is raised after the others have run."""
    with world.together():
        loader = TaskLoader(config)
    failures = []
    for number, spec in enumerate(config.harness.tasks, 1):
        logger.info("Task %d/%d: %s", number, len(config.harness.tasks), name_of(spec))
        try:
            with world.together():
                tasks = loader.load(spec)
            if any(each.OUTPUT_TYPE != "generate_until" for each in tasks["tasks"].values()):
                model.check_can_score(f"The task {name_of(spec)}: ")
            yield _evaluate(HarnessModel(model, world), spec, tasks, config.harness.limit)
        except UserError as error:
            failures.append(str(error))
            if number < len(config.harness.tasks):
                logger.warning("Going on without %s: %s", name_of(spec), error)
    if failures:
        raise UserError("\n".join(failures))


def _evaluate(model: LM, spec: TaskSpec, tasks: dict[str, Any], limit: int | None) -> list[Row]:
    try:
        results = lm_eval.evaluate(
            model, tasks, limit=limit, bootstrap_iters=_BOOTSTRAP_SAMPLES, log_samples=False
        )
    except (AssertionError, LookupError, TypeError, ValueError, TemplateError) as error:
        raise UserError(
            f"lm-eval cannot run the task {name_of(spec)}: {type(error).__name__}: {error}\n"
            "Check that its rows have the task's columns, and are enough for its examples."
        ) from error
    return [row for task, figures in results["results"].items() for row in _rows(task, figures)]


def _rows(task: str, figures: dict[str, Any]) -> Iterator[Row]:
    """lm-eval's keys are `<metric>,<filter>` and `<metric>_stderr,<filter>`."""
    for key, value in figures.items():
        metric, comma, filter_name = key.partition(",")
        if comma and not metric.endswith("_stderr") and isinstance(value, Real):
            row = {"task": task, "metric": metric, "value": float(value)}
            if isinstance(stderr := figures.get(f"{metric}_stderr,{filter_name}"), Real):
                row["stderr"] = float(stderr)
            yield row if filter_name == "none" else row | {"filter": filter_name}
