"""Our models as an lm-eval back end."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from os.path import commonprefix
from typing import Any, NamedTuple, TypeVar

import lm_eval
import torch.distributed as dist
from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from bytelatent.core.errors import UserError
from bytelatent.core.seeds import derive_seed
from bytelatent.evaluation.chat_prompts import ChatPrompts, check_has_template
from bytelatent.evaluation.config import EvalConfig, HarnessConfig, TaskSpec
from bytelatent.evaluation.lost_context import warn_of_lost_context
from bytelatent.evaluation.shuffling import keeping_random_state
from bytelatent.evaluation.task_files import name_of
from bytelatent.evaluation.tasks import TaskLoader
from bytelatent.generation.config import Sampling
from bytelatent.generation.scoring import Request, lost_context
from bytelatent.generation.text_model import TextModel
from bytelatent.parallel.world import World
from bytelatent.pretrained.loading import working_apart
from bytelatent.system.files import Row

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer")
_BOOTSTRAP_SAMPLES = 1000


class _Question(NamedTuple):
    """What it takes to answer one of lm-eval's requests."""

    task: Any
    document: int
    number: int
    args: tuple[Any, ...]


class HarnessModel(LM):
    """Every rank is given all requests, answers its share, and returns all answers.

    lm-eval's own way of sharing them fails when a rank is left without a document.
    """

    def __init__(self, model: TextModel, world: World) -> None:
        super().__init__()
        self._model, self._world = model, world
        self._chat: ChatPrompts | None = None

    @property
    def tokenizer_name(self) -> str:
        return self._model.tokenizer.fingerprint

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """From here on, contexts are read as the template's output, with its special tokens."""
        if self._chat is None:
            model, thinking = self._model, self._model.reading.get("enable_thinking")
            self._chat = ChatPrompts(model.tokenizer, model.add_bos, thinking)
        return self._chat.render(chat_history, add_generation_prompt)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        def answer(mine: Sequence[_Question]) -> list[tuple[tuple[float, bool], int]]:
            texts = (each.args for each in mine)
            pairs = [encode_pair(self._model, asked, said, self._chat) for asked, said in texts]
            lost = [lost_context(pair, self._window) for pair in pairs]
            return list(zip(self._model.score(pairs), lost, strict=True))

        return self._share_and_warn(requests, answer, "Fewer examples may fit.")

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        def answer(mine: Sequence[_Question]) -> Sequence[float]:
            start, encode = [self._model.start_id], self._model.tokenizer.encode
            scores = self._model.score([Request(start, encode(each.args[0])) for each in mine])
            return [score.log_prob for score in scores]

        return self._share(requests, answer)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        remedy = "Fewer examples or a lower max_gen_toks may fit."
        return self._share_and_warn(requests, self._generate, remedy)

    @property
    def _window(self) -> int:
        return self._model.decoder.config.context_length

    def _generate(self, mine: Sequence[_Question]) -> list[tuple[str, int]]:
        """Each one's text, and the number of tokens that its prompt lost."""
        model, by_settings = self._model, defaultdict(list)
        encode = self._chat.encode if self._chat else model.encode_context
        repeats: Counter[object] = Counter()
        for number, each in enumerate(mine):
            repeats[identity := (each.task, each.document, each.number)] += 1
            seed = derive_seed(repeats[identity], *identity)
            settings = _sampling(each.task, each.args[1]).model_dump_json()
            by_settings[settings].append((number, encode(each.args[0]), seed))

        answers = {}
        for settings, group in by_settings.items():
            numbers, prompts, seeds = zip(*group, strict=True)
            sampling = Sampling.model_validate_json(settings)
            room = model.room_for_prompt(sampling)
            rows = model.go_on([prompt[-room:] for prompt in prompts], sampling, seeds)
            for number, prompt, row in zip(numbers, prompts, rows, strict=True):
                answers[number] = row.text(), max(0, len(prompt) - room)
        return [answers[number] for number in range(len(mine))]

    def _share_and_warn(
        self,
        requests: list[Instance],
        answer: Callable[[Sequence[_Question]], Sequence[tuple[Answer, int]]],
        remedy: str,
    ) -> list[Answer]:
        """Each answer comes with the number of tokens that its context lost."""
        results = self._share(requests, answer)
        if self._world.is_main:
            losses = zip(requests, results, strict=True)
            by_task = ((each.task_name, lost) for each, (_, lost) in losses)
            warn_of_lost_context(by_task, self._window, remedy)
        return [result for result, _ in results]

    def _share(
        self, requests: list[Instance], answer: Callable[[Sequence[_Question]], Sequence[Answer]]
    ) -> list[Answer]:
        world = self._world
        questions = [_Question(r.task_name, r.doc_id or 0, r.idx, r.args) for r in requests]
        if world.size > 1:
            # Answers are matched by position, and no seed makes every task shuffle alike in each
            # process: some have a generator of their own. So all answer rank 0's questions.
            sent: list[Any] = [questions]
            dist.broadcast_object_list(sent, group=world.host_group, group_src=0)
            questions = sent[0]
        # By document, so that choices that share a context stay together.
        owners = [each.document % world.layout.data for each in questions]
        mine = [
            each for each, owner in zip(questions, owners, strict=True) if owner == world.data_rank
        ]
        with working_apart(self._model.decoder, world):
            answers = answer(mine)
        by_rank = [iter(each) for each in world.gather_over_data(answers)]
        return [next(by_rank[owner]) for owner in owners]


def encode_pair(
    model: TextModel, context: str, continuation: str, chat: ChatPrompts | None = None
) -> Request:
    """Tokenizes the two as one text, and cuts it where lm-eval's own back ends do."""
    encode: Callable[[str], list[int]] = model.encode_context
    if chat and context.strip():
        encode, continuation = chat.encode, chat.as_text(continuation)
    whole = encode(context + continuation)
    stem = encode(context.rstrip())  # a space belongs to the word after it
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
    draw = options.pop("draw", None)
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
        draw=draw,
        stop=list(filter(None, [until] if isinstance(until, str) else until)),
    )


def run_harness(model: TextModel, config: EvalConfig, world: World) -> Iterator[list[Row]]:
    """For each task, a row for each figure. One that fails is raised after the others have run."""
    with world.together():
        loader = TaskLoader(config)
        if config.harness.apply_chat_template:
            check_has_template(model.tokenizer)
    failures = []
    for number, spec in enumerate(config.harness.tasks, 1):
        logger.info("Task %d/%d: %s", number, len(config.harness.tasks), name_of(spec))
        try:
            with keeping_random_state():
                with world.together():
                    tasks = loader.load(spec)
                if any(each.OUTPUT_TYPE != "generate_until" for each in tasks["tasks"].values()):
                    model.check_can_score(f"The task {name_of(spec)}: ")
                with world.together():
                    rows = _evaluate(HarnessModel(model, world), spec, tasks, config.harness)
        except UserError as error:
            failures.append(str(error))
            if number < len(config.harness.tasks):
                logger.warning("Going on without %s: %s", name_of(spec), error)
        else:
            yield world.gather(rows)[0]
    if failures:
        raise UserError("\n".join(failures))


def _evaluate(model: LM, spec: TaskSpec, tasks: dict[str, Any], config: HarnessConfig) -> list[Row]:
    try:
        results = lm_eval.evaluate(
            model,
            tasks,
            limit=config.limit,
            bootstrap_iters=_BOOTSTRAP_SAMPLES,
            log_samples=False,
            apply_chat_template=config.apply_chat_template,
            fewshot_as_multiturn=config.apply_chat_template,  # as on lm-eval's own command line
            confirm_run_unsafe_code=config.confirm_run_unsafe_code,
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
