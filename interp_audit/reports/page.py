"""Render a result as HTML. A page embeds Plotly, and its security policy forbids network use."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from interp_audit.formatting import escape_nonprintable
from interp_audit.tables import Table


def _load_template(name: str) -> Template:
    loader = PackageLoader("interp_audit", "reports/templates")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters["escape_nonprintable"] = escape_nonprintable
    return environment.get_template(name)


def render_summary(report: Any) -> str:
    """Return the conclusions and main tables of a `Report` as an HTML fragment, for a notebook."""
    tables = filter(None, report.build_overview())
    return _load_template("summary.html").render(report=report, tables=tables)


def render_page(report: Any) -> str:
    """Return the complete offline page of a `Report`."""
    from plotly.offline import get_plotlyjs

    models = report.provenance.models if report.provenance else {}  # `compose` may run no model
    model_rows = [
        {
            "model": name,
            **info.model_dump(exclude={"rounding"}),
            "attached": "; ".join(info.attached) or None,
        }
        for name, info in models.items()
    ]
    columns = model_rows[0] if model_rows else ()
    return _load_template("page.html").render(
        report=report,
        tables=[],
        models=Table("Models", model_rows).select(*columns),
        plotly=get_plotlyjs(),
    )
