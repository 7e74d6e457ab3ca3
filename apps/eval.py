"""Scores a model on lm-eval tasks and held-out text, into <dump_dir>/evals.jsonl.

  python -m apps.eval model_path=runs/a dump_dir=scores        as its run did
  python -m apps.eval model_path=openai-community/gpt2 dump_dir=scores 'eval.harness.tasks=[piqa]'
  python -m apps.eval model_path=runs/a checkpoints=all 'eval.harness.tasks=[piqa]'
  torchrun --nproc-per-node 8 -m apps.eval model_path=runs/a dump_dir=scores eval=commonsense

eval=, data= and +experiment= take their settings from conf/, as in apps.train.
"""

from apps._cli import parser_for, run
from bytelatent.commands.evaluating import evaluate
from bytelatent.config.commands import EvalCommand, load_eval_command


def main() -> None:
    evaluate(load_eval_command(parser_for("eval", __doc__, EvalCommand).parse_args().overrides))


if __name__ == "__main__":
    run(main)
