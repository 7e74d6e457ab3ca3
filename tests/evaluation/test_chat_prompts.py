import lm_eval
import pytest
import torch
import transformers
from lm_eval.models.huggingface import HFLM

import bytelatent as bl
from bytelatent.data.chat import with_template
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.evaluation.chat_prompts import ChatPrompts
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.harness import HarnessModel, run_harness
from bytelatent.evaluation.tasks import TaskLoader
from bytelatent.generation.text_model import TextModel
from bytelatent.parallel.world import World
from tests.evaluation.test_tasks import byte_model, write_rows
from tests.helpers import as_witness, random_decoder

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU = World(torch.device("cpu"))
ASKING = {"test_split": "test", "fewshot_split": "train", "dataset_path": "none"}
ASKING |= {"doc_to_text": "question", "doc_to_target": "answer", "description": "Be brief."}
SCORED = ASKING | {"output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}]}
TASKS = [
    SCORED | {"task": "scored", "num_fewshot": 2},
    SCORED | {"task": "begun", "gen_prefix": "It is"},
    ASKING
    | {"task": "generated", "output_type": "generate_until"}
    | {"generation_kwargs": {"until": ["zzz"], "max_gen_toks": 4}},
]


def test_questions_through_the_template_get_the_answers_of_lm_evals_own_back_end(tmp_path):
    rows = [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(2)]
    for task in TASKS:
        for split in ("train", "test"):
            write_rows(tmp_path / task["task"] / f"{split}.jsonl", rows)
    tokenizer = load_tokenizer("hf", NAME)
    decoder = random_decoder(vocab_size=tokenizer.vocab_size, max_seqlen=128)
    model = TextModel(decoder, tokenizer, False, tokenizer.bos_id, 256)
    witness = HFLM(as_witness(decoder), tokenizer=transformers.AutoTokenizer.from_pretrained(NAME))
    harness = {"tasks": TASKS, "apply_chat_template": True}
    config = EvalConfig(harness=harness, data_dir=str(tmp_path))
    figures = {rows[0]["task"]: rows[0]["value"] for rows in run_harness(model, config, CPU)}

    for spec in TASKS:
        name, samples = spec["task"], []
        for back_end in (HarnessModel(model, CPU), witness):
            tasks = list(TaskLoader(config).load(spec)["tasks"].values())
            results = lm_eval.simple_evaluate(
                back_end,
                tasks=tasks,
                apply_chat_template=True,
                bootstrap_iters=0,
                task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
            )
            samples.append(results["samples"][name])
        for ours, theirs in zip(*samples, strict=True):
            assert ours["arguments"] == theirs["arguments"]
            assert "<|im_start|>assistant" in ours["arguments"][0][0]
            assert ours["resps"][0][0] == pytest.approx(theirs["resps"][0][0], abs=1e-4)
        if name != "generated":
            expected = results["results"][name]["perplexity,none"]
            assert figures[name] == pytest.approx(expected, rel=1e-3)


def prompts_of(template, tmp_path):
    (tmp_path / "t.jinja").write_text(template)
    tokenizer = with_template(load_tokenizer("bytes", None), f"{tmp_path}/t.jinja")
    return ChatPrompts(tokenizer, True, None), tokenizer


def test_a_document_stays_text_and_there_is_one_bos(tmp_path):
    for opening in ("", "{{ bos_token }}"):
        prompts, tokenizer = prompts_of(opening + "{{ messages[0].content ~ eos_token }}", tmp_path)
        text = "a <|end_of_text|>"
        tokens = prompts.encode(prompts.render([{"role": "user", "content": text}]))
        assert tokens == [tokenizer.bos_id, *tokenizer.encode(text), tokenizer.eos_id]


def test_a_description_that_the_template_refuses_is_left_out_with_a_warning(tmp_path, caplog):
    refusing = "{{ raise_exception('No system.') if messages[0].role == 'system' else '' }}"
    prompts, _ = prompts_of(refusing + "{{ messages[0].content }}", tmp_path)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert prompts.render(messages) == "Hi"
    assert "Leaving out the task's description" in caplog.text


def test_a_tokenizer_without_a_template_is_refused():
    harness = {"tasks": ["python_docs_next_word"], "apply_chat_template": True}
    with pytest.raises(bl.UserError, match="apply_chat_template is set, but the tokenizer has no"):
        next(run_harness(byte_model(), EvalConfig(harness=harness), CPU))
