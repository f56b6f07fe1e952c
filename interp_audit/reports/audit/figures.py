"""The figures of an audit. Each has a menu that switches between views, such as the groups."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from plotly.graph_objects import Figure

from interp_audit.merging.audit.predictor_tests import RIDGE_PREDICTOR
from interp_audit.merging.audit.results import NAIVE_METHOD, AuditAnalysis, MergeRecord, PairRecord
from interp_audit.reports.plotting import (
    GRAY,
    REFERENCE_LINE,
    add_curve,
    add_menu,
    create_figure,
    escape_label,
    get_color,
)

MenuViews = list[tuple[str, int, dict[str, Any]]]  # label, trace count and layout of each view

# A fixed choice, so that the figures do not show only the predictors that did best.
_FEATURED_PREDICTORS = ("coord_share_bnd_perm", "cka_mean", "weight_cosine")
_SIDE_LEGEND = {"orientation": "v", "x": 1.02, "xanchor": "left", "y": 1, "yanchor": "top"}
_TRACES_PER_CURVE = 2  # the band and the line


def plot_delta_floor(analysis: AuditAnalysis) -> Figure:
    """Plot each method's Δfloor over pairs as a box."""
    figure = create_figure("", "Δfloor")
    views: MenuViews = []
    units = {group.group: group.unit for group in analysis.groups}
    records = _select_unmarked_merges(analysis)
    for group, group_records in _group_by(records, lambda record: record.group).items():
        by_method = _group_by(group_records, lambda record: record.method)
        for method, method_records in by_method.items():
            figure.add_box(
                y=[record.delta_floor for record in method_records],
                name=method,
                text=_format_pair_labels(method_records),
                boxpoints="all",
                pointpos=0,
                marker={"color": _get_method_color(analysis, method), "size": 4},
                line_width=1,
            )
        layout = {"yaxis.title.text": f"Δfloor, {units[group]}"}
        views.append((escape_label(group), len(by_method), layout))
    figure.update_layout(showlegend=False, yaxis_rangemode="tozero")
    return add_menu(figure, views) if views else figure


def plot_languages(analysis: AuditAnalysis) -> Figure:
    """Plot each method's Δfloor per language as bars, hatched if the score is marked."""
    figure = create_figure("", "Δfloor, nats/byte", height=480)
    views: MenuViews = []
    for pair, pair_scores in _group_by(analysis.languages, lambda s: f"{s.a}, {s.b}").items():
        by_language = _group_by(pair_scores, lambda score: score.language)
        for index, (language, scores) in enumerate(by_language.items()):
            patterns = ["/" if score.marked else "" for score in scores]
            figure.add_bar(
                x=[score.method for score in scores],
                y=[score.delta_floor for score in scores],
                name=escape_label(language),
                marker={"color": get_color(index), "pattern_shape": patterns},
                yhoverformat=".3f",
            )
        views.append((escape_label(pair), len(by_language), {}))
    return add_menu(figure, views)


def plot_dissociation(analysis: AuditAnalysis) -> Figure:
    """Plot each merge's gain in accuracy against its gain in loss, both over the naive merge."""
    figure = create_figure("Δfloor reduction from the naive merge", "accuracy gain over it")
    views: MenuViews = []
    records: list[Any] = [  # whose `delta_floor` and `accuracy` are not None
        record
        for record in _select_unmarked_merges(analysis)
        if record.accuracy is not None and not record.accuracy_marked
    ]
    for group, group_records in _group_by(records, lambda record: record.group).items():
        naive = {(r.a, r.b): r for r in group_records if r.method == NAIVE_METHOD}
        comparable = [r for r in group_records if r.method != NAIVE_METHOD and (r.a, r.b) in naive]
        by_method = _group_by(comparable, lambda record: record.method)
        for method, method_records in by_method.items():
            figure.add_scatter(
                x=[naive[r.a, r.b].delta_floor - r.delta_floor for r in method_records],
                y=[r.accuracy - naive[r.a, r.b].accuracy for r in method_records],
                text=_format_pair_labels(method_records),
                name=method,
                mode="markers",
                marker_color=_get_method_color(analysis, method),
            )
        if by_method:
            views.append((escape_label(group), len(by_method), {}))
    figure.update_layout(legend=_SIDE_LEGEND, showlegend=True)
    return add_menu(figure, views) if views else figure


def plot_barriers(analysis: AuditAnalysis) -> Figure:
    """Plot each method's mean interpolation curve, in a band that spans the range over pairs."""
    figure = create_figure("weight of the second parent", "nats/token above the chord")
    views: MenuViews = []
    for group, group_points in _group_by(analysis.curves, lambda point: point.group).items():
        by_method = _group_by(group_points, lambda point: point.method)
        for method, method_points in by_method.items():
            curve = []
            for weight, points in sorted(_group_by(method_points, lambda p: p.share).items()):
                heights = [point.above_chord for point in points]
                curve.append((weight, fmean(heights), (min(heights), max(heights))))
            add_curve(figure, method, curve, _get_method_color(analysis, method))
        views.append((escape_label(group), _TRACES_PER_CURVE * len(by_method), {}))
    return add_menu(figure, views)


def plot_scale(analysis: AuditAnalysis) -> Figure:
    """Plot each method's mean Δfloor, or its rescue, against the parameter count."""
    figure = create_figure("parameters", "")
    views: MenuViews = []
    sizes = {group.group: group.parameters for group in analysis.list_scaling_groups()}
    summaries = [s for s in analysis.summary if s.group in sizes and s.applicable]
    summaries.sort(key=lambda summary: sizes[summary.group])
    by_method = _group_by(summaries, lambda summary: summary.method)
    estimate_getters = {
        "Δfloor, nats/token": lambda s: (s.mean_delta_floor, s.mean_delta_floor_interval),
        "rescue": lambda s: (s.rescue, s.rescue_interval),
    }
    for title, get_estimate in estimate_getters.items():
        for method, method_summaries in by_method.items():
            curve = [(sizes[summary.group], *get_estimate(summary)) for summary in method_summaries]
            add_curve(figure, method, curve, _get_method_color(analysis, method))
        views.append((title, _TRACES_PER_CURVE * len(by_method), {"yaxis.title.text": title}))
    figure.update_xaxes(type="log", tickvals=list(sizes.values()), tickformat=".3s")
    figure.update_layout(legend=_SIDE_LEGEND)
    return add_menu(figure, views)


def plot_predictors(analysis: AuditAnalysis) -> Figure:
    """Plot each pair's rescue against one predictor at a time."""
    figure = create_figure("", "rescue by the picked alignment method")
    views: MenuViews = []
    pairs = [pair for pair in analysis.pairs if pair.rescue is not None]
    by_group = _group_by(pairs, lambda pair: pair.group)
    all_names = [name for pair in analysis.pairs for name in pair.predictors]
    for name in dict.fromkeys([*_FEATURED_PREDICTORS, *all_names]):
        for index, (group, group_pairs) in enumerate(by_group.items()):
            figure.add_scatter(
                x=[pair.predictors.get(name) for pair in group_pairs],
                y=[pair.rescue for pair in group_pairs],
                text=_format_pair_labels(group_pairs),
                name=escape_label(group),
                mode="markers",
                marker_color=get_color(index),
            )
        views.append((escape_label(name), len(by_group), {"xaxis.title.text": escape_label(name)}))
    return add_menu(figure, views)


def plot_roc(analysis: AuditAnalysis) -> Figure:
    """Plot the held-out ROC curves of the featured predictors and of the ridge."""
    figure = create_figure("false positive rate", "true positive rate", height=460)
    views: MenuViews = []
    names = (*_FEATURED_PREDICTORS, RIDGE_PREDICTOR)
    tests = [test for test in analysis.predictors if test.roc and test.predictor in names]
    by_view = _group_by(tests, lambda test: f"{test.group}, {test.outcome}, {test.held_out}")
    for view_name, view_tests in by_view.items():
        for index, test in enumerate(view_tests):
            false_positive_rates, true_positive_rates = zip(*test.roc, strict=True)
            figure.add_scatter(
                x=false_positive_rates,
                y=true_positive_rates,
                name=escape_label(f"{test.predictor} ({test.auroc:.2f})"),
                mode="lines",
                line_color=get_color(index),
            )
        views.append((escape_label(view_name), len(view_tests), {}))
    figure.add_shape(type="line", x0=0, y0=0, x1=1, y1=1, line=REFERENCE_LINE)
    figure.update_layout(legend=_SIDE_LEGEND)
    return add_menu(figure, views)


def _group_by[T, K](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return `items` grouped by key, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


def _select_unmarked_merges(analysis: AuditAnalysis) -> list[MergeRecord]:
    """Return the applicable merges that have a Δfloor over all their languages."""
    return [
        record
        for record in analysis.records
        if record.status == "done" and not record.marked and record.delta_floor is not None
    ]


def _get_method_color(analysis: AuditAnalysis, method: str) -> str:
    """Return the color that `method` has in all figures."""
    if method == NAIVE_METHOD:
        return GRAY
    methods = list(dict.fromkeys(r.method for r in analysis.records if r.method != NAIVE_METHOD))
    return get_color(methods.index(method))


def _format_pair_labels(records: Iterable[MergeRecord | PairRecord]) -> list[str]:
    return [escape_label(f"{record.a} + {record.b}") for record in records]


@dataclass(frozen=True)
class FigureSpec:
    plot: Callable[[AuditAnalysis], Figure]
    has_plot_data: Callable[[AuditAnalysis], bool]


# The keys are the names that `AuditResult.figure` accepts.
FIGURES = {
    "delta_floor": FigureSpec(
        plot_delta_floor, lambda analysis: any(summary.n for summary in analysis.summary)
    ),
    "languages": FigureSpec(plot_languages, lambda analysis: bool(analysis.languages)),
    "dissociation": FigureSpec(
        plot_dissociation,
        lambda analysis: any(gain.accuracy_gain is not None for gain in analysis.gains),
    ),
    "barriers": FigureSpec(plot_barriers, lambda analysis: bool(analysis.curves)),
    "scale": FigureSpec(
        plot_scale,
        lambda analysis: len({group.parameters for group in analysis.list_scaling_groups()}) > 1,
    ),
    "predictors": FigureSpec(
        plot_predictors, lambda analysis: any(pair.rescue is not None for pair in analysis.pairs)
    ),
    "roc": FigureSpec(plot_roc, lambda analysis: any(test.roc for test in analysis.predictors)),
}
