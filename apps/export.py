"""Writes a folder that transformers' AutoModelForCausalLM and AutoTokenizer load.

python -m apps.export model_path=runs/mine out=exported
python -m apps.export 'model_path=[runs/a,runs/b]' out=their_mean
"""

from apps._cli import parser_for, run
from bytelatent.commands.model_commands import export
from bytelatent.config.commands import ExportCommand, load_command


def main() -> None:
    parser = parser_for("export", __doc__, ExportCommand)
    export(load_command(ExportCommand, parser.parse_args().overrides))


if __name__ == "__main__":
    run(main)
