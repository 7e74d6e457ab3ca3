"""A report as one HTML page, without scripts or links to anything else."""

import time
from functools import cache
from pathlib import Path

import jinja2

from bytelatent.reporting import charts, sections
from bytelatent.reporting.comparison import Comparison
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
    environment.globals |= {"colour": charts.colour, "sections": sections, "read_rows": read_rows}
    return environment.get_template("page.html")


def render(title: str, comparison: Comparison) -> str:
    written = time.strftime("%F %H:%M %Z")
    page = _template().render(title=title, written=written, comparison=comparison)
    return page.encode(errors="replace").decode()  # a folder's name may be no UTF-8
