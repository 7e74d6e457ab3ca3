"""Continues a text, or chats.

python -m apps.generate model_path=runs/first_model 'prompt=def f(x, y):' temperature=0.8
python -m apps.generate model_path=HuggingFaceTB/SmolLM2-135M-Instruct chat=true
python -m apps.generate model_path=runs/first_model prompts_file=prompts.txt out=completions.jsonl
"""

from apps._cli import parser_for, run
from bytelatent.commands.model_commands import generate
from bytelatent.config.commands import GenerateCommand, load_generate_command


def main() -> None:
    parser = parser_for("generate", __doc__, GenerateCommand)
    generate(load_generate_command(parser.parse_args().overrides))


if __name__ == "__main__":
    run(main)
