"""Evaluate each task's controller at other gate counts, alone and composed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from interp_audit import defaults
from interp_audit.controllers.composition import Composition
from interp_audit.controllers.controller import Controller
from interp_audit.controllers.evaluation.results import CapacityMetrics
from interp_audit.controllers.evaluation.tasks import Task
from interp_audit.controllers.serialization import FitSettings
from interp_audit.stats import summarize_bootstrap

RefitFunction = Callable[[int, FitSettings], Controller]  # (task index, settings) -> controller

# The default gate counts, as multiples of the input size.
_REFIT_SIZE_FACTORS = (0.5, 2)
_PRUNE_SIZE_FACTORS = (0.25, 0.5)


def sweep_gate_counts(
    composition: Composition,
    tasks: Sequence[Task],
    gate_counts: Sequence[int],
    refit: RefitFunction | None,
) -> list[CapacityMetrics]:
    """Return the metrics of each task at its input size and at `gate_counts`, sorted by both.

    Controllers are refitted with `refit`, or pruned if that is None. The input size is refitted
    too, so that only the size differs, and not the training rows or the training method.
    """
    components = composition.components
    settings = [_get_fit_settings(component) for component in components]
    channel_counts = [
        len(component_settings.layers) * component.signature.hidden_size
        for component_settings, component in zip(settings, components, strict=True)
    ]

    @cache
    def resize_component(index: int, gate_count: int) -> Controller:
        if refit:
            controller = refit(index, settings[index].model_copy(update={"gates": gate_count}))
        else:
            controller = _prune_by_magnitude(components[index], gate_count)
        return replace(controller, name=f"{gate_count:,} gates")

    metrics: dict[tuple[int, int], CapacityMetrics] = {}  # by task index and gate count
    for sizes in _list_sweep_sizes(components, gate_counts, can_refit=refit is not None):
        resized_components = [
            resize_component(index, min(size, channel_counts[index]))
            for index, size in enumerate(sizes)
        ]
        composed = replace(composition, components=resized_components).controller
        for index, (task, resized) in enumerate(zip(tasks, resized_components, strict=True)):
            gain = task.compute_gain(resized)
            at_input_size = resize_component(index, len(task.controller))
            growth = task.compute_retention(resized, reference=at_input_size) - 1
            row = CapacityMetrics(
                task=task.name,
                gates=len(resized),
                channels=channel_counts[index],
                given_size=len(resized) == len(task.controller),
                refitted=refit is not None,
                **summarize_bootstrap("gain", gain),
                **summarize_bootstrap("growth", growth),
                **summarize_bootstrap("kept", task.compute_retention(composed, reference=resized)),
            )
            metrics.setdefault((index, len(resized)), row)
    return [metrics[key] for key in sorted(metrics)]


def _list_sweep_sizes(
    components: Sequence[Controller], gate_counts: Sequence[int], can_refit: bool
) -> list[list[int]]:
    """Return the gate count of each component at each point of the sweep, input sizes first."""
    input_sizes = [len(component) for component in components]
    if gate_counts:
        other_sizes = [[gate_count] * len(components) for gate_count in gate_counts]
    else:
        factors = _REFIT_SIZE_FACTORS if can_refit else _PRUNE_SIZE_FACTORS
        other_sizes = [[max(1, round(factor * size)) for size in input_sizes] for factor in factors]
    return [input_sizes, *other_sizes]


def _get_fit_settings(controller: Controller) -> FitSettings:
    """Return the settings that `controller` was fitted with, or defaults if it records none."""
    return controller.provenance.fit or FitSettings(
        gates=len(controller),
        max_log_gate=controller.max_log_gate,
        layers=list(range(controller.signature.n_layers)),
        steps=None,
        tolerance=defaults.FIT_TOLERANCE,
        context=None,
        n=None,
        seed=0,
    )


def _prune_by_magnitude(controller: Controller, gate_count: int) -> Controller:
    """Keep the `gate_count` gates with the largest absolute values.

    Gates at the bound tie. The sort is stable, because files list gates in order of importance.
    """
    order = controller.log_gates.abs().float().argsort(descending=True, stable=True)
    return controller.select_gates(order[:gate_count])
