"""The figures of `robustness`. With several operators, a figure has a menu to select one."""

from collections.abc import Callable
from typing import Any

import numpy as np
from plotly.graph_objects import Figure

from interp_audit.formatting import format_estimate
from interp_audit.patching.results import LN2, DistanceSummary, Robustness, ScalingStep
from interp_audit.records import Interval
from interp_audit.reports.plotting import (
    REFERENCE_LINE,
    add_curve,
    add_menu,
    build_heatmap_axes,
    create_figure,
    create_heatmap,
    escape_label,
    get_color,
)
from interp_audit.reports.sentence_tables import format_edit

MAX_SCATTER_VIEWS = 45
_MAX_NAME_LENGTH = 30
_DISTANCE_AXIS_TITLE = "words after the edited word"


def get_short_names(result: Robustness) -> dict[str, str]:
    """Map each model name to its last path component, or to itself if those are not unique."""
    names = {row.model: row.model.rstrip("/").rpartition("/")[2] for row in result.models}
    return names if len(set(names.values())) == len(names) else {name: name for name in names}


def plot_k_distribution(result: Robustness) -> Figure:
    """Plot a box of K for each model, grouped by operator if there are several."""
    figure = create_figure("", "K")
    names = get_short_names(result)
    is_grouped = len(result.operators) > 1
    for index, scores in enumerate(result.models):
        name = names[scores.model]
        figure.add_box(
            y=scores.k,
            x=[escape_label(pair.operator if is_grouped else name) for pair in result.pairs],
            text=[escape_label(format_edit(pair)) for pair in result.pairs],
            name=escape_label(name),
            marker={"color": get_color(index), "size": 4},
            line={"width": 1.5},
            showlegend=is_grouped,
        )
    _mark_ln2_on_y_axis(figure)
    figure.update_xaxes(type="category")
    return figure.update_layout(boxmode="group" if is_grouped else "overlay")


def plot_k_by_distance(result: Robustness) -> Figure:
    """Plot each model's mean K against the distance from the edit."""
    figure = _plot_by_distance(result, "mean K", lambda row: (row.mean_k, row.mean_k_interval))
    _mark_ln2_on_y_axis(figure)
    return figure


def plot_shift_by_distance(result: Robustness) -> Figure:
    """Plot each model's mean |K − ln 2| against the distance from the edit."""
    return _plot_by_distance(
        result, "mean |K − ln 2|", lambda row: (row.mean_shift, row.mean_shift_interval)
    )


def plot_agreement_matrix(result: Robustness) -> Figure:
    """Plot the correlation of K between each two models as a heat map."""
    names = get_short_names(result)
    labels = [escape_label(name, _MAX_NAME_LENGTH) for name in names.values()]
    figure = create_figure("", "", height=200 + 44 * len(names))
    figure.plotly_relayout(build_heatmap_axes(labels, labels))

    def add_traces(operator: str) -> None:
        r_by_models = {
            frozenset((row.a, row.b)): row.r for row in result.agreement if row.operator == operator
        }
        values = [[r_by_models.get(frozenset((a, b))) for b in names] for a in names]
        texts = [["" if r is None else format_estimate(r, digits=2) for r in row] for row in values]
        heatmap = create_heatmap(values, labels, labels, "r")
        heatmap.update(zmin=-1, zmax=1, text=texts, texttemplate="%{text}", xgap=2, ygap=2)
        figure.add_trace(heatmap)

    return _add_operator_views(figure, result, add_traces)


def plot_k_scatter(result: Robustness) -> Figure:
    """Plot one model's K against another's, with a menu to select the models and operator."""
    figure = create_figure("", "", height=480)
    labels = {model: escape_label(name) for model, name in get_short_names(result).items()}
    k_by_model = {scores.model: scores.k for scores in result.models}
    edits = [escape_label(format_edit(pair)) for pair in result.pairs]
    views = []
    for row in result.agreement[:MAX_SCATTER_VIEWS]:
        indices = [i for i, pair in enumerate(result.pairs) if pair.operator == row.operator]
        figure.add_scatter(
            x=[k_by_model[row.a][index] for index in indices],
            y=[k_by_model[row.b][index] for index in indices],
            text=[edits[index] for index in indices],
            mode="markers",
            marker={"color": get_color(0), "opacity": 0.6, "size": 7},
            hovertemplate="%{text}<br>%{x:.3f}, %{y:.3f}<extra></extra>",
        )
        a, b = labels[row.a], labels[row.b]
        r = format_estimate(row.r, row.r_interval, digits=2)
        layout = {"xaxis.title.text": f"K of {a}", "yaxis.title.text": f"K of {b}"}
        views.append((f"{escape_label(row.operator)}: {a} and {b}, r = {r}", 1, layout))
    figure.add_vline(LN2, line=REFERENCE_LINE, layer="below").update_xaxes(zeroline=False)
    _mark_ln2_on_y_axis(figure)
    return add_menu(figure, views)


def plot_agreement_by_distance(result: Robustness) -> Figure:
    """Plot each model's correlation with the reference against the distance from the edit."""
    names = get_short_names(result)
    reference = result.scaling[0].a
    y_title = f"r with {escape_label(names[reference], _MAX_NAME_LENGTH)}"
    figure = create_figure(_DISTANCE_AXIS_TITLE, y_title).update_xaxes(dtick=1, zeroline=False)

    def add_traces(operator: str) -> None:
        for index, model in enumerate(names):
            if model == reference:
                continue
            points = [
                (row.distance, row.r, row.r_interval)
                for row in result.agreement_by_distance
                if row.operator == operator and {row.a, row.b} == {reference, model}
            ]
            add_curve(figure, names[model], points, get_color(index))

    return _add_operator_views(figure, result, add_traces)


def plot_scaling(result: Robustness) -> Figure:
    """Plot each model's correlation with the reference against its parameter count."""
    labels = {
        model: escape_label(name, _MAX_NAME_LENGTH)
        for model, name in get_short_names(result).items()
    }
    figure = create_figure("parameters", f"r with {labels[result.scaling[0].a]}")
    log_sizes = np.log10([step.parameters for step in result.scaling])
    margin = 0.1 + np.ptp(log_sizes) / 4  # for the points' labels
    x_range = [log_sizes.min() - margin, log_sizes.max() + margin]
    figure.update_xaxes(type="log", range=x_range, exponentformat="B", minorloglabels="complete")
    figure.update_yaxes(rangemode="tozero").update_layout(showlegend=False)

    def add_traces(operator: str) -> None:
        steps = [
            step for step in result.scaling if step.operator == operator and step.r is not None
        ]
        r = np.array([step.r for step in steps], float)
        bounds = np.array([step.r_interval or (step.r, step.r) for step in steps]).reshape(-1, 2)
        colors = [get_color(1 if step.sign_change else 0) for step in steps]
        figure.add_scatter(
            x=[step.parameters for step in steps],
            y=r.tolist(),
            error_y={
                "array": (bounds[:, 1] - r).tolist(),
                "arrayminus": (r - bounds[:, 0]).tolist(),
                "thickness": 1,
            },
            text=[labels[step.b] + _format_sign_change(step) for step in steps],
            textposition=["bottom right" if i % 2 else "top left" for i in range(len(steps))],
            mode="lines+markers+text",
            cliponaxis=False,
            line={"color": get_color(0)},
            marker={"size": 10, "color": colors},
            hovertemplate="%{text}<br>r = %{y:.3f}<extra></extra>",
        )

    return _add_operator_views(figure, result, add_traces)


def _plot_by_distance(
    result: Robustness,
    y_title: str,
    get_estimate: Callable[[DistanceSummary], tuple[float, Interval]],
) -> Figure:
    """Plot one curve per model of the value and interval that `get_estimate` selects."""
    figure = create_figure(_DISTANCE_AXIS_TITLE, y_title, height=360)
    figure.update_xaxes(dtick=1, zeroline=False)

    def add_traces(operator: str) -> None:
        for index, (model, name) in enumerate(get_short_names(result).items()):
            points = [
                (row.distance, *get_estimate(row))
                for row in result.by_distance
                if row.model == model and row.operator == operator
            ]
            add_curve(figure, name, points, get_color(index))

    return _add_operator_views(figure, result, add_traces)


def _mark_ln2_on_y_axis(figure: Figure) -> None:
    """Replace the zero line by one at K = ln 2, which means no change."""
    figure.add_hline(LN2, line=REFERENCE_LINE, layer="below").update_yaxes(zeroline=False)
    figure.add_annotation(text="ln 2", xref="paper", x=1, y=LN2, xanchor="left", showarrow=False)


def _format_sign_change(step: ScalingStep) -> str:
    """Return a second line for the label of `step` if the agreement changes sign there."""
    if not step.sign_change:
        return ""
    return "<br>sign change" if step.clear_sign_change else "<br>sign change, not significant"


def _add_operator_views(
    figure: Figure, result: Robustness, add_traces: Callable[[str], None]
) -> Figure:
    """Call `add_traces` for each operator, and add a menu that shows one operator's traces."""
    views: list[tuple[str, int, dict[str, Any]]] = []
    for operator in result.operators:
        previous_trace_count = len(figure.data)
        add_traces(operator)
        views.append((escape_label(operator), len(figure.data) - previous_trace_count, {}))
    return add_menu(figure, views)
