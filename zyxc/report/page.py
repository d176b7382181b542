"""The report as one HTML page that needs no other file and no network."""

import base64
import functools
import hashlib
import html
import importlib.resources
from collections.abc import Sequence

import jinja2

from zyxc.plan.plan import timing_source
from zyxc.report import charts, graph, units
from zyxc.report.plan_report import PlanReport, caveats

_NOTEBOOK_HEIGHT = 900


def page(plans: Sequence[PlanReport]) -> str:
    folder = importlib.resources.files(__package__) / "templates"
    style, script = ((folder / name).read_text("utf-8") for name in ("page.css", "page.js"))
    # The content security policy allows only the script with this hash.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    text = _template().render(plans=plans, style=style, script=script, digest=digest)
    return text.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.


def iframe(report: PlanReport) -> str:
    """The page in a sandboxed iframe, isolated from a notebook's styles and scripts."""
    contents = html.escape(page([report]))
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
        timing_source=timing_source,
        decimal=units.decimal,
        caveats=caveats,
        duration=units.duration,
        percent="{:.1%}".format,
        size=units.size,
    )
    return environment.get_template("page.html")
