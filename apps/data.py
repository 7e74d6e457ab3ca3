"""Shows the text that one step of a run trained on, with its sources.

python -m apps.data runs/a step=4120
python -m apps.data runs/a step=4120 'rows=[0,7]' json=true
"""

from apps._cli import folders_and_keys, parser_for, run
from bytelatent.commands.step_data import show_step
from bytelatent.config.commands import DataCommand, load_command
from bytelatent.core.errors import UserError


def main() -> None:
    parser = parser_for("data", __doc__, DataCommand, "DUMP_DIR | key=value")
    folders, keys = folders_and_keys(parser.parse_args().overrides)
    if len(folders) != 1:
        raise UserError("Name one run folder, as in: python -m apps.data runs/a step=10")
    show_step(folders[0], load_command(DataCommand, keys))


if __name__ == "__main__":
    run(main)
