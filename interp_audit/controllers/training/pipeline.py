"""The pipeline of `fit`: tokenize the data, train a controller, and collect notes."""

from dataclasses import dataclass

from interp_audit.controllers.controller import Controller
from interp_audit.controllers.rounding_error import measure_gain_rounding
from interp_audit.controllers.serialization import FitSettings
from interp_audit.controllers.training.data import TrainingData, tokenize_training_examples
from interp_audit.controllers.training.results import TrainingSummary
from interp_audit.controllers.training.trainer import fit_controller
from interp_audit.hooks.model import HookedTransformer
from interp_audit.inference.notes import build_model_notes
from interp_audit.records import Provenance


@dataclass(frozen=True)
class FitOutput:
    controller: Controller
    summary: TrainingSummary
    provenance: Provenance
    notes: list[str]


def run_fit(model: HookedTransformer, data: TrainingData, settings: FitSettings) -> FitOutput:
    """Train a controller for `model` on `data`, and return it with its summary and notes."""
    train = tokenize_training_examples(model, data.train.examples, settings)
    validation = tokenize_training_examples(model, data.validation_examples, settings)
    controller, summary = fit_controller(model, train, validation, settings)

    is_interrupted = summary.stopped == "interrupted"
    model_info = model.info if is_interrupted else measure_gain_rounding(model, controller, train)
    unknown_count = sum(sequence.unknown_count for sequence in train)
    target_count = sum(sequence.target_count for sequence in train)
    notes = data.notes + build_model_notes(model.name, model_info, unknown_count / target_count)
    if len(controller) < settings.gates:
        notes.append(
            f"The selected layers have only {len(controller):,} channels, and each has a gate."
        )
    provenance = Provenance(
        models={model.name: model_info}, data=data.train.info, seed=settings.seed
    )
    return FitOutput(controller, summary, provenance, notes)
