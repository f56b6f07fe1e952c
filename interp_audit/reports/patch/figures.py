"""The figures of a patch sweep."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from plotly.graph_objects import Figure

from interp_audit.patching.activation.handoff import filter_handoff_pairs, stack_handoff_delta_k
from interp_audit.patching.results import LN2, Handoff, LayerRecovery, PatchedPair, Patching
from interp_audit.reports.plotting import (
    GRAY,
    REFERENCE_LINE,
    add_curve,
    add_menu,
    build_heatmap_axes,
    create_figure,
    create_heatmap,
    escape_label,
    format_tokens_label,
    get_color,
)
from interp_audit.stats import Floats

MAX_HEATMAP_PAIRS = 30
_UNDEFINED_RECOVERY = "No recovery: the edits' effect is too small to divide by"
_DEPTH_AXIS_TITLE = "relative depth (fraction of layers)"
_HANDOFF_CURVE_NAMES = ("at the edited token", "at the last token")


class _HeatmapView(NamedTuple):
    title: str
    values: list[list[float | None]]  # [row][layer]
    row_labels: list[str]


def get_metric_name(result: Patching) -> str:
    """Return the metric to show: recovery if it is defined, and else its numerator delta_k."""
    return "recovery" if result.has_recovery else "delta_k"


def get_metric_value(row: LayerRecovery) -> float:
    """Return the recovery of `row` if it is defined, and else its delta_k."""
    return row.delta_k if row.recovery is None else row.recovery


def plot_layers(result: Patching) -> Figure:
    """Plot the recovery, or else delta_k, by layer, with that of the random-source baseline."""
    rows = result.layers
    if result.has_recovery:
        points = [(row.layer, row.recovery, row.recovery_interval) for row in rows]
        baseline = [
            (row.layer, row.control_recovery, row.control_recovery_interval) for row in rows
        ]
    else:
        points = [(row.layer, row.delta_k, row.delta_k_interval) for row in rows]
        baseline = [(row.layer, row.control_delta_k, row.control_delta_k_interval) for row in rows]
    figure = create_figure("layer", get_metric_name(result))
    _, first_baseline_value, _ = baseline[0]
    if first_baseline_value is not None:
        add_curve(figure, "random-source baseline", baseline, GRAY, "dot")
    add_curve(figure, "modified text", points, get_color(0), "solid")
    figure.update_xaxes(dtick=1 + len(rows) // 20, zeroline=False)
    return figure if result.has_recovery else _mark_undefined_recovery(figure)


def plot_handoff(handoff: Handoff) -> Figure:
    """Plot the recovery at the edited and the last token by depth, and mark the two depths."""
    figure = create_figure(_DEPTH_AXIS_TITLE, "recovery")
    curves = [
        [(row.depth, row.edit_recovery, row.edit_recovery_interval) for row in handoff.layers],
        [(row.depth, row.last_recovery, row.last_recovery_interval) for row in handoff.layers],
    ]
    for index, name in enumerate(_HANDOFF_CURVE_NAMES):
        add_curve(figure, name, curves[index], get_color(index))
    markers = [("half depth", handoff.half_depth, 1), ("crossover", handoff.crossover_depth, 0.94)]
    for name, depth, label_height in markers:
        if depth is not None:
            figure.add_shape(
                type="line", x0=depth, x1=depth, yref="paper", y0=0, y1=1, line=REFERENCE_LINE
            )
            figure.add_annotation(
                text=name, x=depth, y=label_height, yref="paper", xanchor="left", showarrow=False
            )
    return figure


def plot_handoff_delta_k(pairs: Sequence[PatchedPair]) -> Figure:
    """Plot the mean delta_k that underlies the hand-off curves, without marking any depth."""
    figure = create_figure(_DEPTH_AXIS_TITLE, "delta_k")
    curves = stack_handoff_delta_k(filter_handoff_pairs(pairs)).mean(0).tolist()
    for index, name in enumerate(_HANDOFF_CURVE_NAMES):
        curve = curves[index]
        points = [(layer / len(curve), value, None) for layer, value in enumerate(curve, 1)]
        add_curve(figure, name, points, get_color(index))
    return _mark_undefined_recovery(figure)


def plot_heads(result: Patching) -> Figure:
    """Plot the recovery, or else delta_k, as a heat map of heads by layers."""
    head_count = len(result.heads) // len(result.layers)
    view = _HeatmapView(
        title="",
        values=[
            [get_metric_value(row) for row in result.heads[head::head_count]]
            for head in range(head_count)
        ],
        row_labels=[f"head {head}" for head in range(head_count)],
    )
    figure = _plot_layer_heatmaps([view], get_metric_name(result))
    return figure if result.has_recovery else _mark_undefined_recovery(figure)


def plot_pairs(result: Patching) -> Figure:
    """Plot delta_k at the first patched position, as a heat map of pairs by layers."""
    pairs_by_label = _select_largest_effects(result)
    values = [_average_heads(result, pair)[0].tolist() for pair in pairs_by_label.values()]
    return _plot_layer_heatmaps([_HeatmapView("", values, list(pairs_by_label))], "delta_k")


def plot_tokens(result: Patching) -> Figure:
    """Plot delta_k as a heat map of patched tokens by layers, with a menu to select the pair."""
    views = [
        _HeatmapView(
            title=f"{label} in: {escape_label(pair.original)}",
            values=_average_heads(result, pair).tolist(),
            row_labels=[format_tokens_label([token]) for token in pair.tokens],
        )
        for label, pair in _select_largest_effects(result).items()
    ]
    return _plot_layer_heatmaps(views, "delta_k")


def _plot_layer_heatmaps(views: Sequence[_HeatmapView], metric_name: str) -> Figure:
    """Plot one heat map per view, with layers as columns and a menu to switch between them."""
    layer_labels = [str(layer) for layer in range(len(views[0].values[0]))]
    hover_labels = [f"layer {label}" for label in layer_labels]
    row_count = max(len(view.row_labels) for view in views)
    figure = create_figure("layer", "", height=180 + 19 * min(max(row_count, 6), 64))
    for view in views:
        figure.add_trace(create_heatmap(view.values, hover_labels, view.row_labels, metric_name))
    menu = [(view.title, 1, build_heatmap_axes(layer_labels, view.row_labels)) for view in views]
    return add_menu(figure, menu)


def _mark_undefined_recovery(figure: Figure) -> Figure:
    """Add a title which says that `figure` shows no recovery."""
    return figure.update_layout(
        title={"text": _UNDEFINED_RECOVERY, "x": 0.01, "y": 0.98, "font_size": 13}
    )


def _average_heads(result: Patching, pair: PatchedPair) -> Floats:
    """Return the delta_k of `pair` averaged over heads, as [position, layer]."""
    return np.reshape(pair.delta_k, (len(result.layers), -1, len(pair.tokens))).mean(1).T


def _select_largest_effects(result: Patching) -> dict[str, PatchedPair]:
    """Return the pairs with the largest |K − ln 2|, keyed by a label that shows their edit."""
    indices = sorted(range(len(result.pairs)), key=lambda index: -abs(result.pairs[index].k - LN2))
    pairs_by_label = {}
    for index in indices[:MAX_HEATMAP_PAIRS]:
        pair = result.pairs[index]
        original, modified = map(format_tokens_label, (pair.original_span, pair.modified_span))
        pairs_by_label[f"#{index} {original} → {modified}"] = pair
    return pairs_by_label
