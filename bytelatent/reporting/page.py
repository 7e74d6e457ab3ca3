"""A report as one HTML page, without scripts or links to anything else."""

import shlex
import time
from functools import cache
from pathlib import Path

import jinja2

from bytelatent.reporting import charts, rollouts, sections
from bytelatent.reporting.curves import Curves
from bytelatent.reporting.ladder import Ladder
from bytelatent.system.display import printable
from bytelatent.system.files import read_rows


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": charts.short, "printable": lambda x: printable(str(x))}
    environment.filters |= {"shell": lambda path: shlex.quote(str(path))}
    environment.globals |= {"GREY": charts.GREY, "sections": sections, "read_rows": read_rows}
    environment.globals["rollouts_by_step"] = rollouts.rollouts_by_step
    return environment.get_template("page.html")


def render(title: str, ladder: Ladder) -> str:
    written = time.strftime("%F %H:%M %Z")
    parts = {"comparison": ladder.comparison, "ladder": ladder, "curves": Curves(ladder.comparison)}
    page = _template().render(title=title, written=written, **parts)
    return page.encode(errors="replace").decode()  # a folder's name may be no UTF-8
