"""Search for the composition weights with the highest worst-task retention on a validation set."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from interp_audit.controllers.composition import Composition
from interp_audit.controllers.evaluation.results import WeightSearch, WeightTrial
from interp_audit.controllers.evaluation.tasks import Task
from interp_audit.stats import Floats

_MAX_WEIGHT = 2.0
_TRIALS_PER_WEIGHT = 8
_INITIAL_TRUST_RADIUS = 0.25
_FINAL_TRUST_RADIUS = 0.03


def search_weights(composition: Composition, tasks: Sequence[Task]) -> WeightSearch | None:
    """Maximize t such that every task's retention is at least t, from `composition.weights`.

    Clipping makes the objective nonsmooth, so the method is derivative-free. Return None unless
    every task has a significant gain, since the weights would otherwise be fitted to noise.
    """
    from scipy.optimize import minimize

    if any(np.isnan(task.compute_retention(task.controller)[0]) for task in tasks):
        return None
    trials: dict[tuple[float, ...], Floats] = {}

    def compute_retentions(weights: Sequence[float]) -> Floats:
        """Return each task's retention with `weights`, and record it in `trials`."""
        key = tuple(weights)
        if key not in trials:
            controller = replace(composition, weights=key).controller
            trials[key] = np.array([task.compute_retention(controller)[0] for task in tasks])
        return trials[key]

    def compute_constraint_margins(variables: Floats) -> Floats:
        """Return each task's retention minus t. `variables` are the weights followed by t."""
        weights = variables[:-1].clip(0, _MAX_WEIGHT).round(2).tolist()
        return compute_retentions(weights) - variables[-1]

    weight_count = len(composition.weights)
    initial_min_retention = compute_retentions(composition.weights).min()
    weight_bounds = [(0, _MAX_WEIGHT)] * weight_count
    minimize(
        lambda variables: -variables[-1],
        [*np.clip(composition.weights, 0, _MAX_WEIGHT), initial_min_retention],
        method="COBYLA",
        bounds=[*weight_bounds, (None, None)],
        constraints={"type": "ineq", "fun": compute_constraint_margins},
        tol=_FINAL_TRUST_RADIUS,
        options={"rhobeg": _INITIAL_TRUST_RADIUS, "maxiter": _TRIALS_PER_WEIGHT * weight_count},
    )
    return WeightSearch(
        tasks=[task.name for task in tasks],
        rows=[task.row_count for task in tasks],
        trials=[
            WeightTrial(weights=list(weights), kept=retentions.tolist())
            for weights, retentions in trials.items()
        ],
    )
