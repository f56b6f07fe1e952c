"""Building blocks of Plotly figures. All users' text goes through `escape_label`."""

import html
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from interp_audit.formatting import escape_nonprintable
from interp_audit.records import Interval

# Okabe and Ito's palette, which stays distinct for color-blind readers.
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
_COLORS += ["#882255", "#44aa99", "#999933", "#332288"]  # from Tol's, where more are needed
GRAY = "#7b8794"
REFERENCE_LINE = {"color": GRAY, "dash": "dash", "width": 1}
_AXIS = {"gridcolor": "#edf0f3", "zerolinecolor": "#cbd2d9", "automargin": True}


def get_color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def escape_label(text: str, max_length: int = 60) -> str:
    """Truncate `text`, and escape the tags that Plotly and the `$` that notebooks interpret."""
    short = text if len(text) <= max_length else text[: max_length - 1] + "…"
    return html.escape(escape_nonprintable(short), quote=False).replace("$", "&#36;")


def format_tokens_label(tokens: Sequence[str]) -> str:
    """Join `tokens` into a label that shows their spaces and boundaries."""
    return escape_label("|".join(token.replace(" ", "·") for token in tokens), 28)


def create_figure(x_title: str, y_title: str, height: int = 420) -> go.Figure:
    """Return an empty figure in the pages' style."""
    figure = go.Figure()
    figure.update_layout(
        template="none",
        height=height,
        font={"family": "system-ui, sans-serif", "size": 13, "color": "#1f2933"},
        margin={"l": 64, "r": 40, "t": 56, "b": 56},
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1.02, "yanchor": "bottom"},
    )
    figure.update_xaxes(_AXIS, title_text=x_title)
    return figure.update_yaxes(_AXIS, title_text=y_title)


def add_curve(
    figure: go.Figure,
    name: str,
    points: Sequence[tuple[float, float | None, Interval]],
    color: str,
    dash: str = "solid",
) -> None:
    """Add a line through (x, y, interval) `points`, with a band for the intervals."""
    banded = [(x, bounds) for x, _, bounds in points if bounds]
    outline = [(x, low) for x, (low, _) in banded] + [(x, high) for x, (_, high) in banded[::-1]]
    figure.add_scatter(
        x=[x for x, _ in outline],
        y=[y for _, y in outline],
        mode="none",
        fill="toself",
        fillcolor=color,
        opacity=0.14,
        hoverinfo="skip",
        showlegend=False,
        legendgroup=escape_label(name),
    )
    figure.add_scatter(
        x=[x for x, _, _ in points],
        y=[y for _, y, _ in points],
        name=escape_label(name),
        legendgroup=escape_label(name),
        showlegend=True,
        mode="lines+markers",
        line={"color": color, "dash": dash},
        marker={"size": 5},
        yhoverformat=".3f",
    )


def add_bars(
    figure: go.Figure, name: str, bars: Sequence[tuple[str, float | None, Interval]], color: str
) -> None:
    """Add one bar per (label, value, interval). The bars of several calls are grouped."""
    errors = [(y - b[0], b[1] - y) if b and y is not None else (None, None) for _, y, b in bars]
    figure.add_bar(
        x=list(range(len(bars))),
        y=[y for _, y, _ in bars],
        error_y={
            "arrayminus": [r[0] for r in errors],
            "array": [r[1] for r in errors],
            "thickness": 1,
        },
        name=escape_label(name),
        showlegend=True,
        marker_color=color,
        yhoverformat=".3f",
    )
    figure.update_xaxes(
        tickvals=list(range(len(bars))),
        ticktext=[escape_label(x) for x, _, _ in bars],
        showgrid=False,
        zeroline=False,
    )


def create_heatmap(
    values: Sequence[Sequence[float | None]], x: Sequence[str], y: Sequence[str], metric: str
) -> go.Heatmap:
    """Return a heatmap on index axes, since labels may repeat. `build_heatmap_axes` labels them."""
    return go.Heatmap(
        z=values,
        customdata=[[f"{row}<br>{column}" for column in x] for row in y],
        hovertemplate=f"%{{customdata}}<br>{metric} = %{{z:.3f}}<extra></extra>",
        hoverongaps=False,
        colorscale="RdBu",
        zmid=0,
        colorbar={"title": {"text": metric}, "thickness": 14},
    )


def build_heatmap_axes(x: Sequence[str], y: Sequence[str]) -> dict[str, Any]:
    """Return the layout that labels a heatmap's axes, with its first row on top."""
    settings: dict[str, Any] = {"xaxis.range": [-0.5, len(x) - 0.5]}
    settings["yaxis.range"] = [len(y) - 0.5, -0.5]
    for axis, labels in (("xaxis", x), ("yaxis", y)):
        shown = range(0, len(labels), 1 + len(labels) // 64)
        settings |= {
            f"{axis}.tickvals": list(shown),
            f"{axis}.ticktext": [labels[i] for i in shown],
            f"{axis}.zeroline": False,
            f"{axis}.showgrid": False,
        }
    return settings


def add_menu(figure: go.Figure, views: Sequence[tuple[str, int, dict[str, Any]]]) -> go.Figure:
    """Add a menu of `views`, each a label, its count of consecutive traces, and a layout."""
    view_indices = [index for index, (_, traces, _) in enumerate(views) for _ in range(traces)]
    for trace, view_index in zip(figure.data, view_indices, strict=True):
        trace.visible = view_index == 0
    buttons = [
        {
            "label": name,
            "method": "update",
            "args": [{"visible": [o == i for o in view_indices]}, layout],
        }
        for i, (name, _, layout) in enumerate(views)
    ]
    if len(views) > 1:
        corner = {"x": 0, "xanchor": "left", "y": 1.02, "yanchor": "bottom"}
        figure.update_layout(updatemenus=[{"buttons": buttons, "bgcolor": "#fff", **corner}])
    figure.plotly_relayout(views[0][2])
    return figure
