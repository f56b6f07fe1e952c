"""The records of a fit. Importing them loads no model library."""

from typing import Literal

from interp_audit.controllers.serialization import FitSettings
from interp_audit.records import Interval, Record

StopReason = Literal["converged", "steps", "interrupted"]


class ValidationResult(Record):
    """The validation loss after `step` steps, in nats per token."""

    step: int
    tokens: int  # the number of training tokens so far
    nll: float


class TrainingSummary(Record):
    """The outcome of training. Losses are in nats per token, on the validation set."""

    gates: int
    base_nll: float
    nll: float
    gain: float
    gain_interval: Interval
    best_step: int  # 0 if no step lowered the loss
    stopped: StopReason
    checks: list[ValidationResult]
    training_rows: int
    validation_rows: int
    settings: FitSettings
