"""Writes one HTML page for a run, a sweep, or any runs that you name, also while they train.

python -m apps.report runs/first_model
python -m apps.report runs/a runs/b out=comparison.html metric=piqa/acc baseline=b
python -m apps.report runs/ladder 'predict=[1.2B,24B]'
python -m apps.report runs/a steps=4000:4200
"""

import sys

from apps._cli import folders_and_keys, parser_for, run
from bytelatent.config.commands import ReportCommand, load_command
from bytelatent.run.report import Report


def main() -> None:
    parser = parser_for("report", __doc__, ReportCommand, "DUMP_DIR | key=value")
    folders, keys = folders_and_keys(parser.parse_args().overrides)
    command = load_command(ReportCommand, keys)
    report = Report(*folders, **command.model_dump(exclude={"out"}))
    if command.predict:
        print(report.prediction, file=sys.stderr)
    print(report.save(command.out))


if __name__ == "__main__":
    run(main)
