"""The figures of a composition's report."""

from typing import TYPE_CHECKING

from interp_audit.controllers.composition import OverlapStatistics
from interp_audit.controllers.evaluation.diagnosis import TARGET_RETENTION
from interp_audit.controllers.evaluation.results import (
    BASE,
    RANDOM_GATES,
    CompositionEvaluation,
    WeightSearch,
)
from interp_audit.reports.composition.summary import format_weights
from interp_audit.reports.plotting import (
    GRAY,
    REFERENCE_LINE,
    add_bars,
    add_curve,
    create_figure,
    get_color,
)

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


def plot_gates_by_layer(statistics: OverlapStatistics) -> Figure:
    """Plot the gate count per layer of each controller and of the composition."""
    figure = create_figure("layer", "gates")
    for index, summary in enumerate([*statistics.controllers, statistics.composed]):
        points = [(layer, gate_count, None) for layer, gate_count in enumerate(summary.by_layer)]
        add_curve(figure, summary.name, points, get_color(index))
    return figure.update_yaxes(rangemode="tozero")


def plot_retention(evaluation: CompositionEvaluation) -> Figure:
    """Plot the retention of each condition on each task."""
    figure = create_figure("task", "retention")
    conditions = dict.fromkeys(
        row.condition for row in evaluation.outcomes if row.condition != BASE
    )
    for index, condition in enumerate(conditions):
        rows = [evaluation.outcome(task, condition) for task in evaluation.tasks]
        bars = [(row.task, row.kept, row.kept_interval) for row in rows]
        add_bars(figure, condition, bars, GRAY if condition == RANDOM_GATES else get_color(index))
    return figure.add_hline(TARGET_RETENTION, line=REFERENCE_LINE)


def plot_ablations(evaluation: CompositionEvaluation) -> Figure:
    """Plot the retention that removing each cause recovers, per task."""
    figure = create_figure("removed cause", "recovered retention")
    for index, task in enumerate(evaluation.tasks):
        rows = [row for row in evaluation.experiments if row.task == task]
        bars = [(row.without, row.recovered, row.recovered_interval) for row in rows]
        add_bars(figure, task, bars, get_color(index))
    return figure


def plot_capacity(evaluation: CompositionEvaluation) -> Figure:
    """Plot each task's gain against the gate count of its controller."""
    figure = create_figure("gates", "gain (nats/token)")
    for index, task in enumerate(evaluation.tasks):
        rows = [row for row in evaluation.capacity if row.task == task]
        points = [(row.gates, row.gain, row.gain_interval) for row in rows]
        add_curve(figure, task, points, get_color(index))
    return figure.update_yaxes(rangemode="tozero")


def plot_weight_search(search: WeightSearch) -> Figure:
    """Plot each task's retention in each trial, and mark the best trial."""
    figure = create_figure("weights, in trial order", "retention")
    for task_index, task in enumerate(search.tasks):
        points = [
            (trial_index, trial.kept[task_index], None)
            for trial_index, trial in enumerate(search.trials)
        ]
        add_curve(figure, task, points, get_color(task_index))
    labels = [format_weights(trial.weights) for trial in search.trials]
    figure.update_xaxes(tickvals=list(range(len(labels))), ticktext=labels, zeroline=False)
    return figure.add_vline(search.trials.index(search.best), line=REFERENCE_LINE)
