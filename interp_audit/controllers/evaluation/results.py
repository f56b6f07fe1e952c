"""The records of a composition's evaluation. Importing them loads no model library.

A controller's gain on a task is the base model's loss minus its loss, in nats per token. Its
retention, stored as `kept`, is that gain divided by the gain of the task's controller.
"""

from interp_audit.errors import InputError
from interp_audit.inference.metrics import Likelihood
from interp_audit.records import Interval, Record

# Conditions. Every other condition is the controller of the task with the same name.
BASE = "base"
COMPOSED = "composed"
INITIAL_WEIGHTS = "given weights"
RANDOM_GATES = "random gates"
RESERVED_CONDITIONS = (BASE, COMPOSED, INITIAL_WEIGHTS, RANDOM_GATES)

# The causes that ablations remove.
NEGATIVE_TRANSFER = "negative transfer"
GATE_COLLISION = "gate collision"
SATURATION = "saturation"


class WeightTrial(Record):
    """One weight vector that the search evaluated."""

    weights: list[float]
    kept: list[float]  # the retention of each task


class WeightSearch(Record):
    """All trials of a weight search."""

    tasks: list[str]
    rows: list[int]  # the number of validation rows of each task
    trials: list[WeightTrial]  # the first has the initial weights

    @property
    def best(self) -> WeightTrial:
        """The first trial with the highest worst-task retention."""
        return max(self.trials, key=lambda trial: min(trial.kept))


class AnswerMetrics(Record):
    """The exact-match accuracy of generated final answers, for one task and condition."""

    task: str
    condition: str
    n: int
    exact: float
    exact_interval: Interval
    change: float | None  # `exact` minus the base model's, on the same rows
    change_interval: Interval
    texts: list[str]


class _GainMetrics(Record):
    task: str
    condition: str
    gain: float
    gain_interval: Interval
    kept: float | None
    kept_interval: Interval
    excess_kept: float | None  # `kept` minus that of the random-gates baseline
    excess_kept_interval: Interval


class ConditionMetrics(Likelihood, _GainMetrics):
    """The gain, retention and likelihood of one condition on one task."""


class Ablation(Record):
    """The effect on one task of removing the cause `without` from the composition."""

    task: str
    without: str
    recovered: float | None  # the increase in retention
    recovered_interval: Interval


class CapacityMetrics(Record):
    """The gain of a task's controller when resized to `gates`."""

    task: str
    gates: int
    channels: int  # the maximum number of gates
    given_size: bool  # whether `gates` is the size of the input controller
    refitted: bool  # otherwise the input controller was pruned
    gain: float
    gain_interval: Interval
    growth: float | None  # the relative change in gain from the input size
    growth_interval: Interval
    kept: float | None  # the retention of `gain` by a composition of the resized controllers
    kept_interval: Interval


class CompositionEvaluation(Record):
    """All measurements of a composition on a model."""

    tasks: list[str]
    outcomes: list[ConditionMetrics]
    experiments: list[Ablation]
    capacity: list[CapacityMetrics]
    answers: list[AnswerMetrics]
    search: WeightSearch | None

    def outcome(self, task: str, condition: str) -> ConditionMetrics:
        """Look up the metrics of one condition on one task.

        Args:
            task: One of `tasks`.
            condition: "base", "composed", "random gates", "given weights" (after a weight search),
                or a task's name for that task's controller alone.

        Returns:
            The metrics, such as `gain` and `kept` (the retention).
        """
        for row in self.outcomes:
            if (row.task, row.condition) == (task, condition):
                return row
        conditions = dict.fromkeys(row.condition for row in self.outcomes)
        raise InputError(
            f"No outcome for task {task!r} and condition {condition!r}. The tasks are "
            f"{', '.join(self.tasks)}, and the conditions are {', '.join(conditions)}."
        )
