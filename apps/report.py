"""Writes one HTML page for a run, a sweep, or any runs that you name, also while they train.

python -m apps.report runs/first_model
python -m apps.report runs/a runs/b out=comparison.html metric=piqa/acc
"""

import os

from apps._cli import parser_for, run
from bytelatent.config.commands import ReportCommand, load_command
from bytelatent.run.report import Report


def main() -> None:
    parser = parser_for("report", __doc__, ReportCommand, "DUMP_DIR | key=value")
    arguments = parser.parse_args().overrides
    # The folders of a sweep's runs have an equals sign too.
    folders = [each for each in arguments if os.path.isdir(each) or "=" not in each.split("/")[0]]
    command = load_command(ReportCommand, [each for each in arguments if each not in folders])
    print(Report(*folders, metric=command.metric).save(command.out))


if __name__ == "__main__":
    run(main)
