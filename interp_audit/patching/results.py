"""The stored records of `robustness` and `patch`. docs/formats.md describes every field."""

import math
from typing import Any, Literal

from pydantic import Field

from interp_audit.records import Interval, Provenance, Record
from interp_audit.stats import Correlation

LN2 = math.log(2)  # the K of an edit that does not change the entropy


class TextPair(Record):
    original: str
    modified: str
    operator: str


# robustness


class OperatorSummary(Record):
    model: str
    operator: str
    n: int
    mean_k: float
    mean_k_interval: Interval
    sharpened: float
    sharpened_interval: Interval
    mean_kl: float
    mean_kl_interval: Interval
    flip_rate: float
    flip_rate_interval: Interval
    same_tokens: int


class DistanceSummary(Record):
    model: str
    operator: str
    distance: int
    n: int
    mean_k: float
    mean_k_interval: Interval
    mean_shift: float  # of |K − ln 2|
    mean_shift_interval: Interval


class ModelScores(Record):
    """One model's scores. Each list has one entry per pair."""

    model: str
    reused: bool
    unk_rate: float
    sharpened: float
    k: list[float]
    kl: list[float]
    flipped: list[bool]
    k_by_distance: list[list[float | None]]
    token_counts: list[tuple[int, int]]
    token_rank: list[float]


class ModelPair(Record):
    a: str
    b: str
    operator: str


class Agreement(Correlation, ModelPair):
    """The correlation of K between two models."""


class AgreementAtDistance(Agreement):
    distance: int


class AgreementControls(ModelPair):
    token_count: Correlation
    token_rank: Correlation


class ScalingStep(Agreement):
    """The agreement of the model `b` with the reference model `a`."""

    parameters: int
    sign_change: bool
    clear_sign_change: bool  # both intervals exclude zero


class Robustness(Record):
    kind: Literal["robustness"] = "robustness"
    format_version: Literal[1] = 1
    provenance: Provenance
    notes: list[str]
    pairs: list[TextPair]
    models: list[ModelScores]
    summary: list[OperatorSummary]
    by_distance: list[DistanceSummary]
    agreement: list[Agreement]
    agreement_by_distance: list[AgreementAtDistance]
    controls: list[AgreementControls]
    scaling: list[ScalingStep]

    @property
    def operators(self) -> list[str]:
        return list(dict.fromkeys(pair.operator for pair in self.pairs))


# patch


class PatchedPair(TextPair):
    k: float
    # Nested by layer, then by head for the site "head", then by position for the mode "each".
    delta_k: list[Any]
    control_delta_k: list[Any] | None
    original_span: list[str]
    modified_span: list[str]
    tokens: list[str]  # the original's tokens at the patched positions
    # By layer, for the site "resid". The hand-off is computed from these.
    edit_delta_k: list[float] | None
    last_delta_k: list[float] | None
    edit_is_last: bool
    # ln(vocabulary size) − H_original. Results of release 0.4.0 lack it.
    kl_to_uniform: float | None = Field(default=None, exclude_if=lambda value: value is None)


class LayerRecovery(Record):
    layer: int
    delta_k: float
    delta_k_interval: Interval
    recovery: float | None
    recovery_interval: Interval
    control_delta_k: float | None = None
    control_delta_k_interval: Interval = None
    control_recovery: float | None = None
    control_recovery_interval: Interval = None
    excess_recovery: float | None = None  # recovery − control_recovery, with a paired interval
    excess_recovery_interval: Interval = None


class HeadRecovery(LayerRecovery):
    head: int


class HandoffLayer(Record):
    layer: int
    depth: float
    edit_recovery: float | None
    edit_recovery_interval: Interval
    last_recovery: float | None
    last_recovery_interval: Interval


class Handoff(Record):
    n: int
    half_depth: float | None
    half_depth_interval: Interval
    crossover_depth: float | None
    crossover_depth_interval: Interval
    layers: list[HandoffLayer]


class Patching(Record):
    kind: Literal["patch"] = "patch"
    format_version: Literal[1] = 1
    provenance: Provenance
    notes: list[str]
    model: str
    site: str
    positions: str
    controls: int
    unk_rate: float
    pairs: list[PatchedPair]
    layers: list[LayerRecovery]
    heads: list[HeadRecovery]
    handoff: Handoff | None

    @property
    def has_recovery(self) -> bool:
        return self.layers[0].recovery is not None
