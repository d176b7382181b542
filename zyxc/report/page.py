"""The report as one HTML page that needs no other file and no network."""

from __future__ import annotations

import base64
import functools
import hashlib
import html
import importlib.resources
from collections.abc import Sequence

import jinja2

from zyxc.plan.plan import provenance
from zyxc.report import charts, graph, units
from zyxc.report.findings import Findings, difference

_NOTEBOOK_HEIGHT = 900


def page(plans: Sequence[Findings]) -> str:
    folder = importlib.resources.files(__package__) / "templates"
    style, script = ((folder / name).read_text("utf-8") for name in ("page.css", "page.js"))
    # The page's policy lets only this very script run.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    text = _template().render(plans=plans, style=style, script=script, digest=digest)
    return text.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.


def framed(findings: Findings) -> str:
    """The page as part of another, whose styles and scripts it neither sees nor disturbs."""
    contents = html.escape(page([findings]))
    return (
        f'<iframe title="zyxc plan" sandbox="allow-scripts" srcdoc="{contents}" '
        f'style="width: 100%; height: {_NOTEBOOK_HEIGHT}px; border: 0"></iframe>'
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, graph=graph)
    environment.filters.update(
        basis=provenance,
        decimal=units.decimal,
        difference=difference,
        duration=units.duration,
        percent="{:.1%}".format,
        size=units.size,
    )
    return environment.get_template("page.html")
