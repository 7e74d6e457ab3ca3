"""What all commands share."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence

from bytelatent.config.keys import describe_keys
from bytelatent.core.errors import UserError, explaining_file_errors
from bytelatent.core.schema import Section


def parser_for(
    name: str, description: str | None, schema: type[Section], arguments: str = "key=value"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m apps.{name}",
        description=description,
        epilog="\n".join(["keys, with their defaults:", *describe_keys(schema)]).replace("%", "%%"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar=arguments)
    return parser


def folders_and_keys(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The folders of a sweep's runs have an equals sign too."""
    folders = [each for each in arguments if os.path.isdir(each) or "=" not in each.split("/")[0]]
    return folders, [each for each in arguments if each not in folders]


def run(main: Callable[[], None]) -> None:
    """A user's mistake ends in a few lines and status 2. Any other error keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # under an ASCII locale too, text can be shown
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with explaining_file_errors():
            main()
            sys.stdout.flush()
    except UserError as error:
        # In one write, or the lines of several ranks would mix.
        sys.stderr.write(f"error: {error}\n")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the output went to `head`, say
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
