"""Measure how much half precision changes the gain of a controller."""

from collections.abc import Sequence

from interp_audit.controllers.controller import Controller
from interp_audit.hooks.model import HookedTransformer
from interp_audit.inference.rounding_error import (
    Metrics,
    compute_subsample_losses,
    measure_rounding_noise,
)
from interp_audit.inference.sequences import TokenSequence
from interp_audit.records import ModelInfo


def measure_gain_rounding(
    model: HookedTransformer, controller: Controller, sequences: Sequence[TokenSequence]
) -> ModelInfo:
    """Return `model.info`; in half precision, with the rounding error of the per-row gain."""

    def compute_gains() -> Metrics:
        base_losses = compute_subsample_losses(model, sequences)
        with model.attached(*controller.create_scales(model)):
            losses = compute_subsample_losses(model, sequences)
        return {"a row's gain in nats/token": base_losses - losses}

    return measure_rounding_noise(model, compute_gains)
