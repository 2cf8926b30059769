"""Fills in the HTML templates in `templates/`."""

from collections.abc import Iterator
from typing import Any

import jinja2

from logparity._reports.text import counted, percent, quoted, side_line, visible


def render(template: str, **values: Any) -> Iterator[str]:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {helper.__name__: helper for helper in (counted, percent, quoted, side_line, visible)}
    return environment.get_template(template).generate(values)
