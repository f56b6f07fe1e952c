"""Compose controllers as s = clip(Σ wᵢsᵢ), and measure how their gates overlap, without a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from math import sumprod

import torch
from torch import Tensor

from interp_audit.controllers.controller import Controller
from interp_audit.controllers.serialization import ComponentReference, ControllerProvenance
from interp_audit.errors import InputError
from interp_audit.records import Record

_AT_BOUND_THRESHOLD = 0.99  # as a fraction of `max_log_gate`
_WARNING_THRESHOLD = 0.1  # warn if a larger fraction of the gates is opposing or clipped


class ControllerSummary(Record):
    """The size and gate statistics of one controller."""

    name: str
    fingerprint: str
    model: str | None
    weight: float
    gates: int
    max_log_gate: float
    gate_l2: float
    at_bound: float  # the fraction of the gates within 1% of `max_log_gate`
    by_layer: list[int]  # gate counts


class PairOverlap(Record):
    """The overlap of two controllers.

    `gate_cosine` and `opposing_gates` account for the signs of the weights. The norms are
    unweighted.
    """

    a: str
    b: str
    overlap_gates: int
    chance_overlap_gates: float  # the expected overlap with random channels in each layer
    union_gates: int
    opposing_gates: int
    gate_cosine: float | None
    gate_l2_a: float
    gate_l2_b: float


class OverlapStatistics(Record):
    """Everything about a composition that can be computed from its gates alone."""

    controllers: list[ControllerSummary]
    composed: ControllerSummary
    pairs: list[PairOverlap]
    weights: list[float]
    max_log_gate: float
    clipped_fraction: float
    warnings: list[str]


@dataclass(frozen=True)
class Composition:
    """The sum of `components` with `weights`, clipped to ±`max_log_gate`."""

    components: Sequence[Controller]
    weights: Sequence[float]
    max_log_gate: float

    @cached_property
    def flat_indices(self) -> Tensor:
        """The union of the components' gates, in order of first occurrence."""
        all_indices = torch.cat([component.flat_indices for component in self.components])
        return torch.tensor(list(dict.fromkeys(all_indices.tolist())))

    @cached_property
    def weighted_log_gates(self) -> Tensor:
        """The terms wᵢsᵢ at `flat_indices`, shape [component, gate]."""
        terms = [
            weight * component.dense().take(self.flat_indices)
            for weight, component in zip(self.weights, self.components, strict=True)
        ]
        return torch.stack(terms)

    @cached_property
    def unclipped_log_gates(self) -> Tensor:
        """The sum Σ wᵢsᵢ at `flat_indices`, shape [gate]."""
        return self.weighted_log_gates.sum(0)

    @cached_property
    def controller(self) -> Controller:
        """The composed controller, with the training and validation rows of all components."""
        provenances = [component.provenance for component in self.components]
        provenance = ControllerProvenance(
            parts=[
                ComponentReference(
                    name=component.name, fingerprint=component.fingerprint, weight=weight
                )
                for component, weight in zip(self.components, self.weights, strict=True)
            ],
            trained_on=sorted({key for entry in provenances for key in entry.trained_on}),
            validated_on=sorted({key for entry in provenances for key in entry.validated_on}),
        )
        controller = self.create_controller(self.unclipped_log_gates, self.max_log_gate)
        return replace(controller, provenance=provenance, name="composed")

    @property
    def clipped_fraction(self) -> float:
        """The fraction of the gates whose sum exceeds `max_log_gate` by more than rounding."""
        is_clipped = self.unclipped_log_gates.abs() > self.max_log_gate * (1 + 1e-6)
        return is_clipped.double().mean().item()

    def create_controller(self, log_gates: Tensor, max_log_gate: float) -> Controller:
        """Return a controller with `log_gates` at `flat_indices`, clipped to ±`max_log_gate`.

        It gets the model signature of the component that identifies its model most precisely.
        """
        signature = max(
            (component.signature for component in self.components),
            key=lambda signature: (bool(signature.weight_sample), bool(signature.model_name)),
        )
        return Controller.from_log_gates(signature, self.flat_indices, log_gates, max_log_gate)

    def compute_overlap_statistics(self, mismatch_notes: Sequence[str]) -> OverlapStatistics:
        """Summarize each controller and each pair. `mismatch_notes` become the first warnings."""
        summaries = list(map(_summarize_controller, self.components, self.weights))
        pairs = [
            self._compute_pair_overlap(summaries, index_a, index_b)
            for index_a, index_b in combinations(range(len(summaries)), 2)
        ]
        return OverlapStatistics(
            controllers=summaries,
            composed=_summarize_controller(self.controller, weight=1),
            pairs=pairs,
            weights=list(self.weights),
            max_log_gate=self.max_log_gate,
            clipped_fraction=self.clipped_fraction,
            warnings=[*mismatch_notes, *self._format_warnings(summaries, pairs)],
        )

    def _compute_pair_overlap(
        self, summaries: list[ControllerSummary], index_a: int, index_b: int
    ) -> PairOverlap:
        a, b = summaries[index_a], summaries[index_b]
        gates_a, gates_b = self.weighted_log_gates[index_a], self.weighted_log_gates[index_b]
        is_shared = torch.isin(
            self.components[index_a].flat_indices, self.components[index_b].flat_indices
        )
        overlap_count = int(is_shared.sum())
        hidden_size = self.components[0].signature.hidden_size
        return PairOverlap(
            a=a.name,
            b=b.name,
            overlap_gates=overlap_count,
            chance_overlap_gates=sumprod(a.by_layer, b.by_layer) / hidden_size,
            union_gates=a.gates + b.gates - overlap_count,
            opposing_gates=int((gates_a * gates_b < 0).sum()),
            gate_cosine=_compute_cosine(gates_a, gates_b),
            gate_l2_a=a.gate_l2,
            gate_l2_b=b.gate_l2,
        )

    def _format_warnings(
        self, summaries: list[ControllerSummary], pairs: list[PairOverlap]
    ) -> list[str]:
        """Return warnings about all-zero controllers, gate collisions and saturation."""
        warnings = [
            f"Every gate of {summary.name} is zero." for summary in summaries if not summary.gate_l2
        ]
        warnings += [
            f"Gate collision: {pair.a} and {pair.b} have opposite signs at "
            f"{pair.opposing_gates:,} of their {pair.union_gates:,} gates."
            for pair in pairs
            if pair.opposing_gates > _WARNING_THRESHOLD * pair.union_gates
        ]
        if self.clipped_fraction > _WARNING_THRESHOLD:
            warnings.append(
                f"Saturation: {self.clipped_fraction:.0%} of the gates are clipped at "
                f"±{self.max_log_gate:g}. Lower weights, or more gates, would clip fewer."
            )
        if not self.unclipped_log_gates.any():
            warnings.append("Every composed gate is zero, so the composition changes nothing.")
        return warnings


def validate_composable(controllers: Sequence[Controller], allow_mismatch: bool) -> list[str]:
    """Raise unless `controllers` have the same hook site and model. Return any mismatch notes."""
    notes = []
    for a, b in combinations(controllers, 2):
        if a.signature.hook_site != b.signature.hook_site:
            raise InputError(
                f"{a.name} has hook_site {a.signature.hook_site!r} and {b.name} has "
                f"{b.signature.hook_site!r}, but a controller file stores only one hook site. "
                "Fit them at the same site."
            )
        notes += a.signature.validate_compatible(b.signature, (a.name, b.name), allow_mismatch)
    return notes


def _compute_cosine(x: Tensor, y: Tensor) -> float | None:
    """Return the cosine similarity of two vectors, or None if either is zero."""
    norm_product = (x.norm() * y.norm()).item()
    return max(-1, min(1, (x @ y).item() / norm_product)) if norm_product else None


def _summarize_controller(controller: Controller, weight: float) -> ControllerSummary:
    return ControllerSummary(
        name=controller.name,
        fingerprint=controller.fingerprint,
        model=controller.signature.model_name,
        weight=weight,
        gates=len(controller),
        max_log_gate=controller.max_log_gate,
        gate_l2=controller.log_gates.norm().item(),
        at_bound=(controller.raw.tanh().abs() > _AT_BOUND_THRESHOLD).double().mean().item(),
        by_layer=controller.layers.bincount(minlength=controller.signature.n_layers).tolist(),
    )
